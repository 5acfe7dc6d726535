use crate::error::{check, text, Result};
use crate::{sys, Context, Stream};

/// What a call needs, and what would run it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Needs {
    /// 0 but for decode.
    pub plan_bytes: usize,
    /// Also enough for any lengths, and for fewer queries.
    pub workspace_bytes: usize,
    /// The kernel's name.
    pub kernel: String,
    /// A line for each faster kernel that declined.
    pub declined: String,
}

macro_rules! queries {
    ($($name:ident = $function:ident($args:ident);)*) => {$(
        #[doc = concat!("`", stringify!($function), "`")]
        ///
        /// # Safety
        /// `args` and the structs that it points to have their true sizes, and each host pointer in
        /// them is null or valid. Device pointers are not followed.
        pub unsafe fn $name(&self, args: &sys::$args) -> Result<Needs> {
            let mut info = sys::mla_call_info::default();
            // SAFETY: as above. The strings last until this thread's next query.
            unsafe {
                check(sys::$function(self.as_ptr(), args, &mut info))?;
                Ok(Needs {
                    plan_bytes: info.plan_bytes as usize,
                    workspace_bytes: info.workspace_bytes as usize,
                    kernel: text(info.kernel),
                    declined: text(info.declined),
                })
            }
        }
    )*};
}

impl Context {
    queries! {
        decode_query = mla_decode_query(mla_attention_args);
        prefill_query = mla_prefill_query(mla_attention_args);
        select_query = mla_select_query(mla_select_args);
        vsa_query = mla_vsa_query(mla_vsa_args);
        scan_query = mla_scan_query(mla_scan_args);
        prefill_backward_query = mla_prefill_backward_query(mla_prefill_backward_args);
        vsa_backward_query = mla_vsa_backward_query(mla_vsa_backward_args);
        scan_backward_query = mla_scan_backward_query(mla_scan_backward_args);
    }
}

macro_rules! calls {
    ($($name:ident = $function:ident($args:ident);)*) => {$(
        #[doc = concat!("Queues `", stringify!($function), "`.")]
        ///
        /// # Safety
        /// `args` and the structs that it points to have their true sizes, and each host pointer in
        /// them is null or valid. Each device pointer is to as much memory as the shapes and strides
        /// say. Until the stream has finished the call, that memory and the context stay alive,
        /// nothing else writes to that memory, and nothing else reads the outputs.
        pub unsafe fn $name(&self, args: &sys::$args) -> Result<()> {
            // SAFETY: as above.
            check(unsafe { sys::$function(self.context.as_ptr(), args, self.handle) })
        }
    )*};
}

impl Stream<'_> {
    calls! {
        get_sched_meta = mla_get_sched_meta(mla_attention_args);
        decode = mla_decode(mla_attention_args);
        prefill = mla_prefill(mla_attention_args);
        cache_append = mla_cache_append(mla_append_args);
        cache_gather = mla_cache_gather(mla_gather_args);
        prepare = mla_prepare(mla_prepare_args);
        merge = mla_merge(mla_merge_args);
        topk = mla_topk(mla_topk_args);
        select = mla_select(mla_select_args);
        vsa = mla_vsa(mla_vsa_args);
        scan = mla_scan(mla_scan_args);
        prefill_backward = mla_prefill_backward(mla_prefill_backward_args);
        vsa_backward = mla_vsa_backward(mla_vsa_backward_args);
        scan_backward = mla_scan_backward(mla_scan_backward_args);
    }

    /// Queues `mla_prefill_and_prepare`.
    ///
    /// # Safety
    /// As for [`Self::prefill`] and [`Self::prepare`].
    pub unsafe fn prefill_and_prepare(
        &self,
        attention: &sys::mla_attention_args,
        epilogue: &sys::mla_prepare_args,
    ) -> Result<()> {
        let context = self.context.as_ptr();
        // SAFETY: as above.
        check(unsafe { sys::mla_prefill_and_prepare(context, attention, epilogue, self.handle) })
    }
}
