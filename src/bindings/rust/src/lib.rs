//! Multi-head Latent Attention for inference servers. `mla.h` is the manual of every struct.
//!
//! Contexts, memory and streams are safe. The compute calls are `unsafe`, since their structs hold
//! device pointers whose sizes and lifetimes nothing can check.
//!
//! ```
//! let context = mla::Context::new()?;
//! let lengths = context.upload(&[128, 10])?;
//! assert_eq!(lengths.to_vec()?, [128, 10]);
//! # Ok::<(), mla::Error>(())
//! ```

#[macro_use]
mod structs;
mod calls;
mod context;
mod error;
mod memory;
#[rustfmt::skip]
pub mod sys;

pub use calls::Needs;
pub use context::{device_count, Backend, Context, Device, Kernel};
pub use error::{Error, Result};
pub use memory::{Buffer, Element, Stream};
