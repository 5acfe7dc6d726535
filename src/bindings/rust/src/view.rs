use std::ops::Range;
use std::ptr;

use crate::error::{invalid, Result};
use crate::{sys, Buffer, Context, Element};

/// A tensor of `N` axes in a borrowed [`Buffer`]. Its last axis is contiguous.
#[derive(Clone, Copy, Debug)]
pub struct View<'a, T, const N: usize> {
    context: &'a Context,
    pointer: *const T,
    // Each size is from 1 to i32::MAX, since the C API takes 0 as a request for its default.
    shape: [usize; N],
    strides: [usize; N],
}

/// The same for an output, which borrows its buffer exclusively.
#[derive(Debug)]
pub struct ViewMut<'a, T, const N: usize>(pub(crate) View<'a, T, N>);

impl<T: Element> Buffer<'_, T> {
    /// Its first values as a packed tensor.
    pub fn view<const N: usize>(&self, shape: [usize; N]) -> Result<View<'_, T, N>> {
        let mut strides = [0; N];
        let mut count = 1_usize;
        for (stride, size) in strides.iter_mut().zip(shape).rev() {
            *stride = count;
            count = count.saturating_mul(size);
        }
        if count == 0 || count > self.len() || shape.iter().any(|&size| size > i32::MAX as usize) {
            return Err(invalid(format!(
                "shape is {shape:?}; its sizes must be 1 to 2^31 - 1, and fit a buffer of {}",
                self.len()
            )));
        }
        Ok(View {
            context: self.context,
            pointer: self.as_ptr(),
            shape,
            strides,
        })
    }

    /// The same for an output.
    pub fn view_mut<const N: usize>(&mut self, shape: [usize; N]) -> Result<ViewMut<'_, T, N>> {
        self.view(shape).map(ViewMut)
    }
}

impl<T: Element, const N: usize> View<'_, T, N> {
    /// The size of each axis.
    pub fn shape(&self) -> [usize; N] {
        self.shape
    }

    /// A range of one axis, which must not be empty.
    pub fn slice(mut self, axis: usize, range: Range<usize>) -> Result<Self> {
        if axis >= N || range.is_empty() || range.end > self.shape[axis] {
            return Err(invalid(format!(
                "{range:?} is no range of axis {axis} of the shape {:?}",
                self.shape
            )));
        }
        self.pointer = self.pointer.wrapping_add(range.start * self.strides[axis]);
        self.shape[axis] = range.len();
        Ok(self)
    }

    /// Its address, if it belongs to `context` and has this shape.
    pub(crate) fn checked(
        &self,
        name: &str,
        context: &Context,
        shape: [usize; N],
    ) -> Result<*const T> {
        if !ptr::eq(self.context, context) {
            return Err(invalid(format!("{name} belongs to another context")));
        }
        if self.shape != shape {
            return Err(invalid(format!(
                "{name} has the shape {:?}; it must be {shape:?}",
                self.shape
            )));
        }
        Ok(self.pointer)
    }

    pub(crate) fn stride(&self, axis: usize) -> i64 {
        self.strides[axis] as i64
    }

    /// For a tensor whose first axes are requests, tokens and heads.
    pub(crate) fn row_strides(&self) -> sys::mla_strides {
        sys::mla_strides {
            // A ragged batch has one request on this axis, and must give it no stride.
            request: if self.shape[0] > 1 { self.stride(0) } else { 0 },
            token: self.stride(1),
            head: self.stride(2),
        }
    }
}

impl<T: Element, const N: usize> ViewMut<'_, T, N> {
    /// The size of each axis.
    pub fn shape(&self) -> [usize; N] {
        self.0.shape
    }

    /// A range of one axis, which must not be empty.
    pub fn slice(self, axis: usize, range: Range<usize>) -> Result<Self> {
        self.0.slice(axis, range).map(Self)
    }
}
