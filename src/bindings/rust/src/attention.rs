use std::ptr;

use crate::error::{invalid, Result};
use crate::{sys, Buffer, Cache, Context, Number, View, ViewMut};

#[derive(Clone, Copy, Debug)]
enum Keys<'a> {
    Paged {
        page_table: View<'a, i32, 2>,
        lengths: View<'a, i32, 1>,
    },
    Listed {
        slots: View<'a, i32, 3>,
    },
}

/// The inputs of an attention call over a cache. `q` is `[batch, q_len, heads, d_qk]`.
///
/// The library checks the values of tables, lengths and lists on the device, so a bad one raises a
/// [fault](Context::faults) and touches no other memory.
#[derive(Clone, Copy, Debug)]
pub struct Attention<'a, T> {
    q: View<'a, T, 4>,
    cache: &'a Cache<'a>,
    keys: Keys<'a>,
    offsets: Option<View<'a, i32, 1>>,
    sinks: Option<View<'a, f32, 1>>,
    mask: sys::mla_mask,
    softmax_scale: f32,
}

impl<'a, T: Number> Attention<'a, T> {
    /// Each request sees `lengths[request]` keys, in the pages of its row of `page_table`.
    pub fn dense(
        q: View<'a, T, 4>,
        cache: &'a Cache<'a>,
        page_table: View<'a, i32, 2>,
        lengths: View<'a, i32, 1>,
    ) -> Self {
        Self::new(
            q,
            cache,
            Keys::Paged {
                page_table,
                lengths,
            },
        )
    }

    /// Each query token sees its list in `slots` of `[batch, q_len, topk]`, where -1 is a hole.
    pub fn sparse(q: View<'a, T, 4>, cache: &'a Cache<'a>, slots: View<'a, i32, 3>) -> Self {
        Self::new(q, cache, Keys::Listed { slots })
    }

    /// A request's queries are its last tokens, and each sees the keys up to its own.
    pub fn causal(self) -> Self {
        Self {
            mask: sys::MLA_MASK_CAUSAL,
            ..self
        }
    }

    /// Request r has the tokens `offsets[r]` to `offsets[r + 1]`. The first axis of `q`, of the lists
    /// and of the results then has size 1.
    pub fn ragged(self, offsets: View<'a, i32, 1>) -> Self {
        Self {
            offsets: Some(offsets),
            ..self
        }
    }

    /// The default is 1 / sqrt(d_qk), which is not DeepSeek's.
    pub fn softmax_scale(self, softmax_scale: f32) -> Self {
        Self {
            softmax_scale,
            ..self
        }
    }

    /// An attention sink for each head.
    pub fn sinks(self, sinks: View<'a, f32, 1>) -> Self {
        Self {
            sinks: Some(sinks),
            ..self
        }
    }

    fn new(q: View<'a, T, 4>, cache: &'a Cache<'a>, keys: Keys<'a>) -> Self {
        Self {
            q,
            cache,
            keys,
            offsets: None,
            sinks: None,
            mask: sys::MLA_MASK_NONE,
            softmax_scale: 0.0,
        }
    }

    /// Checks the inputs, and calls `call` with their description, which is valid until it returns.
    fn with_args(
        &self,
        context: &Context,
        call: impl FnOnce(sys::mla_attention_args) -> Result<()>,
    ) -> Result<()> {
        if !ptr::eq(self.cache.context(), context) {
            return Err(invalid("cache belongs to another context".into()));
        }
        let [outer, tokens, heads, _] = self.q.shape();
        let outer = if self.offsets.is_some() { 1 } else { outer };
        let batch = self.offsets.map_or(outer, |offsets| offsets.shape()[0] - 1);
        let cache = self.cache.describe();
        let mut selection = sys::mla_selection::default();
        let mut args = sys::mla_attention_args {
            batch: batch as i32,
            heads: heads as i32,
            q_format: T::FORMAT,
            out_format: T::FORMAT,
            q: self
                .q
                .checked(
                    "q",
                    context,
                    [outer, tokens, heads, self.cache.layout().d_qk],
                )?
                .cast(),
            q_strides: self.q.row_strides(),
            cache: &cache,
            mask: self.mask,
            softmax_scale: self.softmax_scale,
            ..Default::default()
        };
        if let Some(offsets) = self.offsets {
            args.q_offsets = offsets.checked("offsets", context, [batch + 1])?;
            args.q_tokens = tokens as i64;
        } else {
            args.q_len = tokens as i32;
        }
        if let Some(sinks) = self.sinks {
            args.sinks = sinks.checked("sinks", context, [heads])?;
        }
        match self.keys {
            Keys::Paged {
                page_table,
                lengths,
            } => {
                let [_, pages] = page_table.shape();
                args.page_table = page_table.checked("page_table", context, [batch, pages])?;
                args.page_table_len = pages as i64;
                args.page_table_stride = page_table.stride(0);
                args.kv_lens = lengths.checked("lengths", context, [batch])?;
            }
            Keys::Listed { slots } => {
                let [.., topk] = slots.shape();
                selection.indices = slots.checked("slots", context, [outer, tokens, topk])?;
                selection.topk = topk as i32;
                selection.strides = sys::mla_strides {
                    head: 0,
                    ..slots.row_strides()
                };
                args.selection = &selection;
            }
        }
        call(args)
    }
}

/// The plan and the scratch memory of attention calls. It grows to the largest call that it serves,
/// and after that allocates nothing.
#[derive(Debug)]
pub struct Workspace<'a> {
    plan: Buffer<'a, u8>,
    scratch: Buffer<'a, u8>,
}

impl Context {
    /// An empty workspace.
    pub fn workspace(&self) -> Result<Workspace<'_>> {
        Ok(Workspace {
            plan: self.zeros(0)?,
            scratch: self.zeros(0)?,
        })
    }
}

impl Workspace<'_> {
    /// Balances a step's lengths over the device, for the calls of [`decode`](Self::decode) that
    /// follow. Until it is first called, each of those plans for itself.
    pub fn plan<T: Number>(&mut self, attention: &Attention<T>) -> Result<()> {
        let context = self.plan.context;
        attention.with_args(context, |mut args| {
            // SAFETY: with_args has checked the shapes, and buffers wait for the default stream.
            unsafe {
                (args.plan, args.plan_bytes) =
                    grown(&mut self.plan, context.decode_query(&args)?.plan_bytes)?;
                context.default_stream().get_sched_meta(&args)
            }
        })
    }

    /// Attends a few queries of each request. `out` is `[batch, q_len, heads, d_v]`, and `lse` lacks
    /// the last of those axes.
    pub fn decode<T: Number>(
        &mut self,
        attention: &Attention<T>,
        out: ViewMut<T, 4>,
        lse: Option<ViewMut<f32, 3>>,
    ) -> Result<()> {
        self.attend(attention, out, lse, false)
    }

    /// The same for the many queries of a prompt, with no plan.
    pub fn prefill<T: Number>(
        &mut self,
        attention: &Attention<T>,
        out: ViewMut<T, 4>,
        lse: Option<ViewMut<f32, 3>>,
    ) -> Result<()> {
        self.attend(attention, out, lse, true)
    }

    fn attend<T: Number>(
        &mut self,
        attention: &Attention<T>,
        ViewMut(out): ViewMut<T, 4>,
        lse: Option<ViewMut<f32, 3>>,
        is_prefill: bool,
    ) -> Result<()> {
        let context = self.plan.context;
        attention.with_args(context, |mut args| {
            let [outer, tokens, heads, _] = attention.q.shape();
            let shape = [outer, tokens, heads, attention.cache.layout().d_v];
            args.out = out.checked("out", context, shape)?.cast_mut().cast();
            args.out_strides = out.row_strides();
            if let Some(ViewMut(lse)) = lse {
                args.lse = lse
                    .checked("lse", context, [outer, tokens, heads])?
                    .cast_mut();
                args.lse_strides = lse.row_strides();
            }
            (args.plan, args.plan_bytes) = grown(&mut self.plan, 0)?;
            let stream = context.default_stream();
            // SAFETY: as in plan(), and the outputs are borrowed exclusively.
            unsafe {
                let needs = if is_prefill {
                    context.prefill_query(&args)
                } else {
                    context.decode_query(&args)
                }?;
                (args.workspace, args.workspace_bytes) =
                    grown(&mut self.scratch, needs.workspace_bytes)?;
                if is_prefill {
                    stream.prefill(&args)
                } else {
                    stream.decode(&args)
                }
            }
        })
    }
}

/// Replaces a buffer that has fewer than `bytes`. Returns its address and size.
fn grown(buffer: &mut Buffer<u8>, bytes: usize) -> Result<(*mut std::ffi::c_void, u64)> {
    if buffer.len() < bytes {
        *buffer = buffer.context.zeros(bytes)?;
    }
    Ok((buffer.as_mut_ptr().cast(), buffer.len() as u64))
}
