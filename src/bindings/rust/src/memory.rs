use std::ffi::c_void;
use std::mem::{size_of, size_of_val};
use std::ptr;

use crate::error::{check, invalid, Result};
use crate::{sys, Context};

/// What a [`Buffer`] can hold.
///
/// # Safety
/// The type has no padding, any bits are a value of it, and it is aligned to at most 256 bytes.
pub unsafe trait Element: Copy {}

macro_rules! elements {
    ($($type:ty)*) => {$(
        // SAFETY: it is a plain number.
        unsafe impl Element for $type {}
    )*};
}
elements!(u8 i8 u16 i16 u32 i32 u64 i64 f32);

/// Device memory. Dropping it waits for the default stream, and then frees it.
#[derive(Debug)]
pub struct Buffer<'a, T> {
    pub(crate) context: &'a Context,
    pointer: *mut T,
    len: usize,
}

// SAFETY: it owns its memory, which any thread may use.
unsafe impl<T: Element> Send for Buffer<'_, T> {}
// SAFETY: writing to it takes `&mut`, or an unsafe call.
unsafe impl<T: Element> Sync for Buffer<'_, T> {}

/// A queue of calls: the default one, or one that is destroyed when it is dropped.
#[derive(Debug)]
pub struct Stream<'a> {
    pub(crate) context: &'a Context,
    pub(crate) handle: *mut c_void,
    is_owned: bool,
}

// SAFETY: the GPU runtimes let any thread use a stream.
unsafe impl Send for Stream<'_> {}
// SAFETY: and several at once.
unsafe impl Sync for Stream<'_> {}

impl Context {
    /// A copy of `values` on the device.
    pub fn upload<T: Element>(&self, values: &[T]) -> Result<Buffer<'_, T>> {
        let mut buffer = self.allocate(values.len())?;
        buffer.write(values)?;
        Ok(buffer)
    }

    /// `len` zeros on the device.
    pub fn zeros<T: Element + Default>(&self, len: usize) -> Result<Buffer<'_, T>> {
        const BYTES_AT_ONCE: usize = 1 << 22;
        let buffer = self.allocate::<T>(len)?;
        let zeros = vec![T::default(); len.min(BYTES_AT_ONCE / size_of::<T>().max(1))];
        for first in (0..len).step_by(zeros.len().max(1)) {
            let part = &zeros[..zeros.len().min(len - first)];
            // SAFETY: the part lies within the buffer.
            unsafe {
                self.copy(
                    buffer.pointer.wrapping_add(first),
                    part.as_ptr(),
                    size_of_val(part),
                )
            }?;
        }
        Ok(buffer)
    }

    /// A stream that runs independently of the default one.
    pub fn stream(&self) -> Result<Stream<'_>> {
        let mut handle = ptr::null_mut();
        // SAFETY: it writes one pointer.
        check(unsafe { sys::mla_stream_create(self.as_ptr(), &mut handle) })?;
        Ok(Stream {
            context: self,
            handle,
            is_owned: true,
        })
    }

    /// The stream that a [`Buffer`]'s copies are on.
    pub fn default_stream(&self) -> Stream<'_> {
        // SAFETY: null is the default stream.
        unsafe { self.borrow_stream(ptr::null_mut()) }
    }

    /// Another library's `cudaStream_t` or `hipStream_t`.
    ///
    /// # Safety
    /// It is one of this context's device, and outlives the result.
    pub unsafe fn borrow_stream(&self, handle: *mut c_void) -> Stream<'_> {
        Stream {
            context: self,
            handle,
            is_owned: false,
        }
    }

    fn allocate<T>(&self, len: usize) -> Result<Buffer<'_, T>> {
        let bytes = len
            .checked_mul(size_of::<T>())
            .ok_or_else(|| invalid(format!("len is {len}; its bytes overflow")))?;
        let mut pointer = ptr::null_mut();
        // SAFETY: it writes one pointer.
        check(unsafe { sys::mla_malloc(self.as_ptr(), bytes as u64, &mut pointer) })?;
        Ok(Buffer {
            context: self,
            pointer: pointer.cast(),
            len,
        })
    }

    /// # Safety
    /// Both have so many bytes.
    unsafe fn copy<T>(&self, to: *mut T, from: *const T, bytes: usize) -> Result<()> {
        // SAFETY: as above. The copy is done when it returns.
        check(unsafe {
            sys::mla_copy(
                self.as_ptr(),
                to.cast(),
                from.cast(),
                bytes as u64,
                ptr::null_mut(),
            )
        })
    }
}

impl<T: Element> Buffer<'_, T> {
    /// In elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its address on the device, for an input.
    pub fn as_ptr(&self) -> *const T {
        self.pointer
    }

    /// The same for an output.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.pointer
    }

    /// Replaces its first values.
    pub fn write(&mut self, values: &[T]) -> Result<()> {
        if values.len() > self.len {
            return Err(invalid(format!(
                "{} values do not fit a buffer of {}",
                values.len(),
                self.len
            )));
        }
        // SAFETY: they fit.
        unsafe {
            self.context
                .copy(self.pointer, values.as_ptr(), size_of_val(values))
        }
    }

    /// Its values, once the default stream's calls are done.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = Vec::with_capacity(self.len);
        // SAFETY: there is room, and a buffer is filled before it is handed out.
        unsafe {
            self.context
                .copy(values.as_mut_ptr(), self.pointer, self.len * size_of::<T>())?;
            values.set_len(self.len);
        }
        Ok(values)
    }
}

impl<T> Drop for Buffer<'_, T> {
    fn drop(&mut self) {
        let _ = self.context.default_stream().synchronize();
        // SAFETY: it came from this context's mla_malloc, and no safe call still uses it.
        unsafe { sys::mla_free(self.context.as_ptr(), self.pointer.cast()) };
    }
}

impl Stream<'_> {
    /// The `cudaStream_t` or `hipStream_t`.
    pub fn as_ptr(&self) -> *mut c_void {
        self.handle
    }

    /// Waits for its calls.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        check(unsafe { sys::mla_synchronize(self.context.as_ptr(), self.handle) })
    }
}

impl Drop for Stream<'_> {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: it came from this context's mla_stream_create.
            unsafe { sys::mla_stream_destroy(self.context.as_ptr(), self.handle) };
        }
    }
}
