use std::ffi::{c_char, CStr};
use std::fmt;

use crate::sys;

/// A failed call, which has left its outputs untouched.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    /// One of `sys::MLA_ERROR_*`.
    pub status: sys::mla_status,
    /// Names the field, its value and what is accepted.
    pub message: String,
}

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: every status has a static name.
        let name = unsafe { text(sys::mla_status_name(self.status)) };
        write!(formatter, "{name}: {}", self.message)
    }
}

impl std::error::Error for Error {}

/// # Safety
/// `pointer` is a C string.
pub(crate) unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: as above.
    unsafe { CStr::from_ptr(pointer) }
        .to_string_lossy()
        .into_owned()
}

pub(crate) fn invalid(message: String) -> Error {
    Error {
        status: sys::MLA_ERROR_INVALID_ARGUMENT,
        message,
    }
}

pub(crate) fn check(status: sys::mla_status) -> Result<()> {
    if status == sys::MLA_OK {
        return Ok(());
    }
    // SAFETY: the message is this thread's, and lasts until its next failure.
    let message = unsafe { text(sys::mla_last_error()) };
    Err(Error { status, message })
}
