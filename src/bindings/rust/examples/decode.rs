//! One decode step, on the GPU if there is one.
use mla::sys::{mla_attention_args, mla_cache, MLA_FORMAT_BF16};

const HEADS: usize = 16;
const D_QK: usize = 576;
const D_V: usize = 512;

fn bf16(value: f32) -> u16 {
    (value.to_bits() >> 16) as u16
}

fn main() -> mla::Result<()> {
    // A key of ones and a key of threes. Zero queries weigh them alike.
    let context = mla::Context::new()?;
    let mut pages = context.upload(&[[bf16(1.0); D_QK], [bf16(3.0); D_QK]].concat())?;
    let q = context.zeros::<u16>(HEADS * D_QK)?;
    let lengths = context.upload(&[2])?;
    let table = context.upload(&[1, 0])?;
    let mut out = context.zeros::<u16>(HEADS * D_V)?;

    let cache = mla_cache {
        format: MLA_FORMAT_BF16,
        num_pages: 2,
        page_size: 1,
        d_qk: D_QK as i32,
        data: pages.as_mut_ptr().cast(),
        ..Default::default()
    };
    let mut args = mla_attention_args {
        batch: 1,
        heads: HEADS as i32,
        q: q.as_ptr().cast(),
        cache: &cache,
        kv_lens: lengths.as_ptr(),
        page_table: table.as_ptr(),
        page_table_len: 2,
        out: out.as_mut_ptr().cast(),
        ..Default::default()
    };

    // SAFETY: `cache` is the one host pointer.
    let needs = unsafe { context.decode_query(&args) }?;
    let mut plan = context.zeros::<u8>(needs.plan_bytes)?;
    let mut workspace = context.zeros::<u8>(needs.workspace_bytes)?;
    args.plan = plan.as_mut_ptr().cast();
    args.plan_bytes = plan.len() as u64;
    args.workspace = workspace.as_mut_ptr().cast();
    args.workspace_bytes = workspace.len() as u64;

    let stream = context.stream()?;
    // SAFETY: the buffers have those shapes, and outlive the wait.
    let queued = unsafe {
        stream
            .get_sched_meta(&args)
            .and_then(|()| stream.decode(&args))
    };
    stream.synchronize().and(queued)?;

    assert_eq!(out.to_vec()?, [bf16(2.0); HEADS * D_V]);
    println!("{} gave the mean 2", needs.kernel);
    Ok(())
}
