//! The idiomatic layer.
use mla::{sys, Backend, Context};

#[test]
fn errors_have_a_status_and_their_own_threads_message() {
    std::thread::scope(|scope| {
        for device in 1..5 {
            scope.spawn(move || {
                for _ in 0..100 {
                    let error = Context::on(Backend::Cpu, device).unwrap_err();
                    assert_eq!(error.status, sys::MLA_ERROR_NO_DEVICE);
                    assert!(error.to_string().contains(&format!("device is {device};")));
                }
            });
        }
    });
}

#[test]
fn a_context_describes_itself() {
    let context = Context::cpu(3).unwrap();
    assert_eq!(context.device().unwrap().compute_units, 3);
    assert_eq!(mla::device_count(Backend::Cpu), Ok(1));
    let last = context.kernels().unwrap().pop().unwrap();
    assert_eq!(
        (last.name.as_str(), last.unavailable, last.serves),
        ("cpu_scan_backward", None, sys::MLA_OPERATOR_SCAN_BACKWARD)
    );
}

#[test]
fn buffers_check_their_sizes() {
    let context = Context::new().unwrap();
    let mut buffer = context.zeros::<i32>(3).unwrap();
    buffer.write(&[7, 8]).unwrap();
    assert!(buffer.write(&[1; 4]).is_err());
    assert_eq!(buffer.to_vec().unwrap(), [7, 8, 0]);
    assert!(context.zeros::<u64>(usize::MAX).is_err());
    assert_eq!(context.upload::<f32>(&[]).unwrap().to_vec().unwrap(), []);
    assert!(context.zeros::<u8>(5 << 20).unwrap().to_vec().unwrap() == vec![0; 5 << 20]);
}

#[test]
fn appends_keys_and_reports_a_fault() {
    let context = Context::new().unwrap();
    let mut pages = context.zeros::<u16>(4).unwrap();
    let keys = context
        .upload(&[0x3f80u16, 0x4000, 0x4040, 0x4080])
        .unwrap();
    let slots = context.upload(&[1, 2]).unwrap();
    let cache = sys::mla_cache {
        format: sys::MLA_FORMAT_BF16,
        num_pages: 1,
        page_size: 2,
        d_qk: 2,
        data: pages.as_mut_ptr().cast(),
        ..Default::default()
    };
    let args = sys::mla_append_args {
        cache: &cache,
        tokens: 2,
        slots: slots.as_ptr(),
        keys: keys.as_ptr().cast(),
        ..Default::default()
    };
    // SAFETY: the buffers have those shapes, and to_vec() waits.
    unsafe { context.default_stream().cache_append(&args) }.unwrap();
    assert_eq!(pages.to_vec().unwrap(), [0, 0, 0x3f80, 0x4000]);
    assert_eq!(context.faults(), Ok(sys::MLA_FAULT_SLOT));
    context.clear_faults(sys::MLA_FAULT_SLOT).unwrap();
    assert_eq!(context.faults(), Ok(0));
}

#[test]
fn the_crate_has_the_librarys_version() {
    let mut info = sys::mla_build_info::default();
    // SAFETY: it fills `info` with static strings.
    let version = unsafe {
        assert_eq!(sys::mla_get_build_info(&mut info), sys::MLA_OK);
        std::ffi::CStr::from_ptr(info.version)
    };
    assert_eq!(version.to_str(), Ok(env!("CARGO_PKG_VERSION")));
}
