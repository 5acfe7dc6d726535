//! A decode loop, on the GPU if there is one.
#![forbid(unsafe_code)]
use mla::{Attention, Bf16, CacheLayout, Format};

const HEADS: usize = 16;
const D_QK: usize = 576;
const D_V: usize = 512;

/// Exact for the small whole numbers here.
fn bf16(value: i32) -> Bf16 {
    Bf16(((value as f32).to_bits() >> 16) as u16)
}

fn main() -> mla::Result<()> {
    let context = mla::Context::new()?;
    let layout = CacheLayout {
        format: Format::Bf16,
        pages: 2,
        page_size: 4,
        d_qk: D_QK,
        d_v: D_V,
    };
    let mut cache = context.cache(layout)?;
    let mut workspace = context.workspace()?;
    let page_table = context.upload(&[0, 1])?;
    let q = context.zeros::<Bf16>(HEADS * D_QK)?;
    let mut key = context.zeros(D_QK)?;
    let (mut slot, mut length) = (context.zeros(1)?, context.zeros(1)?);
    let mut out = context.zeros(HEADS * D_V)?;

    for step in 0..8 {
        key.write(&[bf16(2 * step); D_QK])?;
        slot.write(&[step])?;
        length.write(&[step + 1])?;
        cache.append(key.view([1, D_QK])?, slot.view([1])?)?;

        let queries = q.view([1, 1, HEADS, D_QK])?;
        let attention =
            Attention::dense(queries, &cache, page_table.view([1, 2])?, length.view([1])?);
        workspace.plan(&attention)?; // once a step
        workspace.decode(&attention, out.view_mut([1, 1, HEADS, D_V])?, None)?; // once a layer

        // Zero queries weigh all keys alike.
        assert_eq!(out.to_vec()?, [bf16(step); HEADS * D_V]);
    }
    println!(
        "{} gave the mean of the keys at each step",
        context.device()?.name
    );
    Ok(())
}
