use crate::{sys, Element};

/// The bits of a bfloat16.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Bf16(pub u16);

/// The bits of an IEEE half-precision number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Fp16(pub u16);

// SAFETY: it is a u16.
unsafe impl Element for Bf16 {}
// SAFETY: so is this.
unsafe impl Element for Fp16 {}

/// What queries, keys and results can be.
///
/// # Safety
/// A value of `FORMAT` has the size of the type.
pub unsafe trait Number: Element {
    /// One of `sys::MLA_FORMAT_*`.
    const FORMAT: sys::mla_format;
}

macro_rules! numbers {
    ($($type:ty = $format:ident;)*) => {$(
        // SAFETY: the format is the type's own.
        unsafe impl Number for $type {
            const FORMAT: sys::mla_format = sys::$format;
        }
    )*};
}
numbers! {
    Bf16 = MLA_FORMAT_BF16;
    Fp16 = MLA_FORMAT_FP16;
    f32 = MLA_FORMAT_FP32;
}
