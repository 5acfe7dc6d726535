//! The operators beside attention.
use mla::{sys, Context};

#[test]
fn scans_and_takes_the_largest() {
    let context = Context::new().unwrap();
    let u = context.upload(&[3f32, 4., -5.]).unwrap();
    let ones = context.upload(&[1f32; 3]).unwrap();
    let a = context.zeros::<f32>(1).unwrap();
    let mut sums = context.zeros::<f32>(3).unwrap();
    let mut best = context.zeros::<i32>(1).unwrap();
    let scan = sys::mla_scan_args {
        batch: 1,
        channels: 1,
        steps: 3,
        states: 1,
        u: u.as_ptr().cast(),
        delta: ones.as_ptr().cast(),
        b: ones.as_ptr().cast(),
        c: ones.as_ptr().cast(),
        a: a.as_ptr(),
        out: sums.as_mut_ptr().cast(),
        ..Default::default()
    };
    let topk = sys::mla_topk_args {
        rows: 1,
        len: 3,
        topk: 1,
        scores: sums.as_ptr(),
        indices: best.as_mut_ptr(),
        ..Default::default()
    };
    // SAFETY: the buffers have those shapes, and to_vec() waits.
    unsafe {
        context.default_stream().scan(&scan).unwrap();
        context.default_stream().topk(&topk).unwrap();
    }
    assert_eq!(sums.to_vec().unwrap(), [3., 7., 2.]);
    assert_eq!(best.to_vec().unwrap(), [1]);
}

#[test]
fn select_and_vsa_say_what_they_need() {
    let context = Context::cpu(1).unwrap();
    let cache = sys::mla_cache {
        format: sys::MLA_FORMAT_FP8_132,
        page_size: 64,
        ..Default::default()
    };
    let select = sys::mla_select_args {
        batch: 1,
        heads: 64,
        cache: &cache,
        max_kv_len: 1000,
        topk: 8,
        ..Default::default()
    };
    let vsa = sys::mla_vsa_args {
        batch: 1,
        heads: 1,
        d: 64,
        q_len: 640,
        topk: 2,
        ..Default::default()
    };
    let stream = context.default_stream();
    // SAFETY: their only pointer is to `cache`.
    unsafe {
        assert_eq!(context.select_query(&select).unwrap().workspace_bytes, 4032);
        assert!(context.vsa_query(&vsa).unwrap().kernel.starts_with("cpu_"));
        for refusal in [stream.select(&select), stream.vsa(&vsa)] {
            assert!(refusal.unwrap_err().to_string().contains("q is NULL"));
        }
    }
}

#[test]
fn normalizes_a_row_in_place() {
    let context = Context::new().unwrap();
    let mut row = context.upload(&[3f32; 8]).unwrap();
    let values = row.as_mut_ptr().cast();
    let transform = sys::mla_transform {
        width: 8,
        format: sys::MLA_FORMAT_FP32,
        values,
        norm: sys::MLA_NORM_RMS,
        epsilon: 7.,
        out: values,
        ..Default::default()
    };
    let transforms = [std::ptr::from_ref(&transform)];
    let args = sys::mla_prepare_args {
        count: 1,
        transforms: transforms.as_ptr(),
        tokens: 1,
        ..Default::default()
    };
    // SAFETY: the buffer has that shape, and to_vec() waits.
    unsafe { context.default_stream().prepare(&args).unwrap() };
    assert_eq!(row.to_vec().unwrap(), [0.75; 8]);
}
