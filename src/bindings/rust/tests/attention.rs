//! The safe calls give the right values, and refuse whatever could reach outside a buffer.
use mla::{sys, Attention, Bf16, Cache, CacheLayout, Context, Format, Result};

const WIDTH: usize = 512;
const LAYOUT: CacheLayout = CacheLayout {
    format: Format::Bf16,
    pages: 2,
    page_size: 2,
    d_qk: WIDTH,
    d_v: 1,
};

/// Slot i holds a key whose values are all 3 * 2^i, which is exact or nearly so in every format.
fn filled(context: &Context, layout: CacheLayout) -> Result<Cache<'_>> {
    let mut cache = context.cache(layout)?;
    let keys: Vec<_> = (0..4)
        .flat_map(|i| vec![Bf16(0x4040 + 0x80 * i); layout.d_qk])
        .collect();
    let (keys, slots) = (context.upload(&keys)?, context.upload(&[0, 1, 2, 3])?);
    cache.append(keys.view([4, layout.d_qk])?, slots.view([4])?)?;
    Ok(cache)
}

fn assert_near(found: &[f32], wanted: &[f32]) {
    let is_near = found
        .iter()
        .zip(wanted)
        .all(|(a, b)| (a - b).abs() <= 1e-3 * b.abs());
    assert!(
        is_near && found.len() == wanted.len(),
        "{found:?}, not {wanted:?}"
    );
}

fn message<T: std::fmt::Debug>(result: Result<T>) -> String {
    result.unwrap_err().message
}

#[test]
fn sparse_decode_reads_every_format() -> Result<()> {
    use Format::*;
    let context = Context::new()?;
    for format in [
        Bf16,
        Fp16,
        E4m3 { scale: 0.5 },
        Fp8Of656,
        Fp8Of584,
        Fp8Of528,
        Fp4Of288,
        Q8_0,
    ] {
        let d_qk = if format == Fp8Of656 { 576 } else { WIDTH };
        let cache = filled(
            &context,
            CacheLayout {
                format,
                d_qk,
                ..LAYOUT
            },
        )?;
        let (q, slots) = (
            context.zeros::<f32>(2 * d_qk)?,
            context.upload(&[3, -1, 0, 1, 2, 3])?,
        );
        let mut out = context.zeros(2)?;
        let lists = slots.view([2, 1, 3])?.slice(2, 0..2)?;
        let attention = Attention::sparse(q.view([2, 1, 1, d_qk])?, &cache, lists);
        context
            .workspace()?
            .decode(&attention, out.view_mut([2, 1, 1, 1])?, None)?;
        assert_near(&out.to_vec()?, &[24.0, 9.0]);
    }
    Ok(())
}

#[test]
fn ragged_causal_prefill_fills_a_slice() -> Result<()> {
    let context = Context::new()?;
    let cache = filled(&context, LAYOUT)?;
    let (q, sinks) = (context.zeros::<f32>(3 * WIDTH)?, context.upload(&[0.0])?);
    let numbers = context.upload(&[0, 2, 3, 2, 1])?;
    let part = |range| numbers.view([5])?.slice(0, range);
    let table = context.upload(&[1, 9, 0, 9])?;
    let (mut out, mut lse) = (context.zeros(6)?, context.zeros(3)?);
    let attention = Attention::dense(
        q.view([1, 3, 1, WIDTH])?,
        &cache,
        table.view([2, 2])?.slice(1, 0..1)?,
        part(3..5)?,
    )
    .ragged(part(0..3)?)
    .causal()
    .sinks(sinks.view([1])?);
    let slice = out.view_mut([1, 3, 2, 1])?.slice(2, 1..2)?;
    context
        .workspace()?
        .prefill(&attention, slice, Some(lse.view_mut([1, 3, 1])?))?;
    // The sink counts as one more key, whose value is 0.
    assert_near(&out.to_vec()?, &[0.0, 6.0, 0.0, 12.0, 0.0, 1.5]);
    assert_near(&lse.to_vec()?, &[0.0, 2_f32.ln(), 0.0]);
    Ok(())
}

#[test]
fn bad_shapes_are_named_and_bad_values_raise_a_fault() -> Result<()> {
    let (context, other) = (Context::new()?, Context::cpu(1)?);
    let cache = filled(&context, LAYOUT)?;
    let (q, mut out) = (context.zeros::<Bf16>(2 * WIDTH)?, context.zeros(2)?);
    let (ints, foreign) = (context.upload(&[7, 7])?, other.upload(&[0, 0])?);
    assert!(message(q.view([3, WIDTH])).contains("fit a buffer of 1024"));
    assert!(message(q.view([0, 1])).contains("must be 1 to"));
    assert!(message(q.view([usize::MAX, 2])).contains("must be 1 to"));
    assert!(message(q.view([2, 4])?.slice(0, 1..3)).contains("1..3 is no range"));
    assert!(message(context.cache(CacheLayout {
        format: Format::Fp8Of656,
        ..LAYOUT
    }))
    .contains("d_qk is 512"));

    let (queries, table, lengths) = (
        q.view([2, 1, 1, WIDTH])?,
        ints.view([2, 1])?,
        ints.view([2])?,
    );
    let mut decode = |queries, table, lengths, rows| {
        let attention = Attention::dense(queries, &cache, table, lengths);
        context
            .workspace()?
            .decode(&attention, out.view_mut([rows, 1, 1, 1])?, None)
    };
    assert!(message(decode(queries.slice(3, 0..9)?, table, lengths, 2)).starts_with("q has"));
    assert!(
        message(decode(queries, table.slice(0, 0..1)?, lengths, 2)).starts_with("page_table has")
    );
    assert!(message(decode(queries, table, ints.view([1])?, 2)).starts_with("lengths has"));
    assert!(message(decode(queries, table, foreign.view([2])?, 2)).contains("another context"));
    assert!(message(decode(queries, table, lengths, 1)).starts_with("out has"));
    decode(queries, table, lengths, 2)?;
    assert_eq!(out.to_vec()?, [Bf16(0); 2]);
    assert_eq!(
        context.faults()?,
        sys::MLA_FAULT_PAGE_ID | sys::MLA_FAULT_KV_LENGTH
    );
    Ok(())
}
