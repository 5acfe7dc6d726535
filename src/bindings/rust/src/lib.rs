//! Multi-head Latent Attention for inference servers. `mla.h` is the manual of every struct.
//!
//! A decode loop needs no `unsafe`: a [`Cache`], an [`Attention`] and a [`Workspace`] take [`View`]s,
//! whose shapes they check. Those calls are queued on the default stream, in order with the copies of
//! every [`Buffer`].
//!
//! The methods of [`Stream`] reach all of the C API, on any stream. They are `unsafe`, since their
//! structs hold device pointers whose sizes and lifetimes nothing can check.
//!
//! A view keeps its buffer borrowed, so an output cannot also be an input:
//!
//! ```compile_fail,E0502
//! let context = mla::Context::new()?;
//! let mut values = context.zeros::<f32>(8)?;
//! let input = values.view([8])?;
//! let output = values.view_mut([8])?;
//! assert_eq!(input.shape(), output.shape());
//! # Ok::<(), mla::Error>(())
//! ```

#[macro_use]
mod structs;
mod attention;
mod cache;
mod calls;
mod context;
mod error;
mod memory;
mod numbers;
#[rustfmt::skip]
pub mod sys;
mod view;

pub use attention::{Attention, Workspace};
pub use cache::{Cache, CacheLayout, Format};
pub use calls::Needs;
pub use context::{device_count, Backend, Context, Device, Kernel};
pub use error::{Error, Result};
pub use memory::{Buffer, Element, Stream};
pub use numbers::{Bf16, Fp16, Number};
pub use view::{View, ViewMut};
