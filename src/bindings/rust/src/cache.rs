use crate::error::{invalid, Result};
use crate::{sys, Buffer, Context, Number, View};

/// How a cache stores its keys. `docs/formats.md` has every byte.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Format {
    /// Two bytes a value.
    Bf16,
    /// Two bytes a value.
    Fp16,
    /// One byte a value.
    E4m3 {
        /// The factor of every value.
        scale: f32,
    },
    /// DeepSeek V3.2's, for keys of 576 values.
    Fp8Of656,
    /// DeepSeek V4's, for keys of 512 values.
    Fp8Of584,
    /// DeepSeek V4.1's, for keys of 512 values.
    Fp8Of528,
    /// DeepSeek V4.1's in four bits, for keys of 512 values.
    Fp4Of288,
    /// NVFP4, for keys of 576 values.
    Fp4Of352,
    /// ggml's, for keys of any multiple of 32 values.
    Q8_0,
}

impl Format {
    /// The C API's name for it, and the bytes of a key.
    fn describe(self, d_qk: usize) -> (sys::mla_format, usize) {
        match self {
            Self::Bf16 => (sys::MLA_FORMAT_BF16, 2 * d_qk),
            Self::Fp16 => (sys::MLA_FORMAT_FP16, 2 * d_qk),
            Self::E4m3 { .. } => (sys::MLA_FORMAT_E4M3, d_qk),
            Self::Fp8Of656 => (sys::MLA_FORMAT_FP8_656, 656),
            Self::Fp8Of584 => (sys::MLA_FORMAT_FP8_584, 584),
            Self::Fp8Of528 => (sys::MLA_FORMAT_FP8_528, 528),
            Self::Fp4Of288 => (sys::MLA_FORMAT_FP4_288, 288),
            Self::Fp4Of352 => (sys::MLA_FORMAT_FP4_352, 352),
            Self::Q8_0 => (sys::MLA_FORMAT_Q8_0, d_qk.div_ceil(32) * 34),
        }
    }
}

/// The sizes of a cache with one KV head.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CacheLayout {
    /// How keys are stored.
    pub format: Format,
    /// The number of pages.
    pub pages: usize,
    /// The tokens in a page.
    pub page_size: usize,
    /// The values in a key.
    pub d_qk: usize,
    /// How many of those, from the first, are its value.
    pub d_v: usize,
}

/// One layer's paged cache, which owns its memory.
#[derive(Debug)]
pub struct Cache<'a> {
    layout: CacheLayout,
    data: Buffer<'a, u8>,
    scale: Option<Buffer<'a, f32>>,
}

impl Context {
    /// A cache of zeros.
    pub fn cache(&self, layout: CacheLayout) -> Result<Cache<'_>> {
        let CacheLayout {
            format,
            pages,
            page_size,
            d_qk,
            d_v,
        } = layout;
        if [pages, page_size, d_qk, d_v]
            .iter()
            .any(|&size| size == 0 || size > i32::MAX as usize)
        {
            return Err(invalid(format!(
                "the sizes of {layout:?} must be 1 to 2^31 - 1"
            )));
        }
        let bytes = (pages * page_size).saturating_mul(format.describe(d_qk).1);
        let scale = match format {
            Format::E4m3 { scale } => Some(self.upload(&[scale])?),
            _ => None,
        };
        let cache = Cache {
            layout,
            data: self.zeros(bytes)?,
            scale,
        };
        // Appending no keys has the library check the layout.
        cache.queue_append(sys::mla_append_args::default())?;
        Ok(cache)
    }
}

impl Cache<'_> {
    /// What it was made with.
    pub fn layout(&self) -> CacheLayout {
        self.layout
    }

    /// Quantizes `keys` of `[tokens, d_qk]` into `slots`, each `page * page_size + offset`. A negative
    /// slot writes nothing, and one past the end raises a fault.
    pub fn append<T: Number>(&mut self, keys: View<T, 2>, slots: View<i32, 1>) -> Result<()> {
        let [tokens] = slots.shape();
        self.queue_append(sys::mla_append_args {
            format: T::FORMAT,
            tokens: tokens as i64,
            slots: slots.checked("slots", self.context(), [tokens])?,
            keys: keys
                .checked("keys", self.context(), [tokens, self.layout.d_qk])?
                .cast(),
            strides: sys::mla_strides {
                token: keys.stride(0),
                ..Default::default()
            },
            ..Default::default()
        })
    }

    fn queue_append(&self, args: sys::mla_append_args) -> Result<()> {
        let cache = &self.describe();
        // SAFETY: the callers have checked the shapes, and buffers wait for the default stream.
        unsafe {
            self.context()
                .default_stream()
                .cache_append(&sys::mla_append_args { cache, ..args })
        }
    }

    pub(crate) fn context(&self) -> &Context {
        self.data.context
    }

    pub(crate) fn describe(&self) -> sys::mla_cache {
        sys::mla_cache {
            format: self.layout.format.describe(self.layout.d_qk).0,
            num_pages: self.layout.pages as i64,
            page_size: self.layout.page_size as i32,
            d_qk: self.layout.d_qk as i32,
            d_v: self.layout.d_v as i32,
            data: self.data.as_ptr().cast_mut().cast(),
            scale: self.scale.as_ref().map_or(std::ptr::null(), Buffer::as_ptr),
            ..Default::default()
        }
    }
}
