use std::ptr;

use crate::error::{check, text, Result};
use crate::sys;

/// Where a context computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
#[non_exhaustive]
pub enum Backend {
    /// The build's GPU platform if it has a device, else the CPU.
    Auto = sys::MLA_BACKEND_AUTO,
    /// Threads of this process.
    Cpu = sys::MLA_BACKEND_CPU,
    /// NVIDIA GPUs.
    Cuda = sys::MLA_BACKEND_CUDA,
    /// AMD GPUs.
    Hip = sys::MLA_BACKEND_HIP,
}

/// 1 for the CPU, and 0 for a platform that is not built or has no driver.
pub fn device_count(backend: Backend) -> Result<i32> {
    let mut count = 0;
    // SAFETY: it writes one number.
    check(unsafe { sys::mla_get_device_count(backend as i32, &mut count) })?;
    Ok(count)
}

/// What a context runs on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Device {
    /// The maker's name for it.
    pub name: String,
    /// Such as "sm_90", "gfx942" or "x86_64".
    pub architecture: String,
    /// SMs, CUs or CPU threads.
    pub compute_units: i32,
    /// Total, not free.
    pub memory_bytes: u64,
}

/// A row of the kernel table.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Kernel {
    /// What a call's `kernel` takes.
    pub name: String,
    /// Why the context cannot run it.
    pub unavailable: Option<String>,
    /// One of `sys::MLA_OPERATOR_*`.
    pub serves: sys::mla_operator,
}

/// One device of one back end. Threads may share it.
#[derive(Debug)]
pub struct Context(*mut sys::mla_context);

// SAFETY: the library lets any thread use or destroy a context.
unsafe impl Send for Context {}
// SAFETY: and several use it at once.
unsafe impl Sync for Context {}

impl Context {
    /// On the first GPU if there is one, else on the CPU.
    pub fn new() -> Result<Self> {
        Self::on(Backend::Auto, 0)
    }

    /// On a device, by its runtime's number.
    pub fn on(backend: Backend, device: i32) -> Result<Self> {
        Self::create(backend, device, 0)
    }

    /// On the CPU. 0 threads means one for each core.
    pub fn cpu(threads: i32) -> Result<Self> {
        Self::create(Backend::Cpu, 0, threads)
    }

    fn create(backend: Backend, device: i32, cpu_threads: i32) -> Result<Self> {
        let args = sys::mla_context_args {
            backend: backend as i32,
            device,
            cpu_threads,
            ..Default::default()
        };
        let mut context = ptr::null_mut();
        // SAFETY: `args` has its true size, and no pointers.
        check(unsafe { sys::mla_context_create(&args, &mut context) })?;
        Ok(Self(context))
    }

    /// For the functions of [`sys`].
    pub fn as_ptr(&self) -> *mut sys::mla_context {
        self.0
    }

    /// What it runs on.
    pub fn device(&self) -> Result<Device> {
        let mut info = sys::mla_device_info::default();
        // SAFETY: `info` has its true size, and its strings last as long as the context.
        unsafe {
            check(sys::mla_get_device_info(self.0, &mut info))?;
            Ok(Device {
                name: text(info.name),
                architecture: text(info.architecture),
                compute_units: info.compute_units,
                memory_bytes: info.memory_bytes,
            })
        }
    }

    /// The kernels of this build, each operator's fastest first.
    pub fn kernels(&self) -> Result<Vec<Kernel>> {
        let mut info = sys::mla_kernel_info::default();
        // SAFETY: as in device(), but that `unavailable` may be null.
        unsafe {
            (0..sys::mla_kernel_count())
                .map(|index| {
                    check(sys::mla_get_kernel_info(self.0, index, &mut info))?;
                    let unavailable = (!info.unavailable.is_null()).then(|| text(info.unavailable));
                    Ok(Kernel {
                        name: text(info.name),
                        unavailable,
                        serves: info.serves,
                    })
                })
                .collect()
        }
    }

    /// The `sys::MLA_FAULT_*` bits raised so far. It does not wait for queued calls.
    pub fn faults(&self) -> Result<sys::mla_fault> {
        let mut faults = 0;
        // SAFETY: it writes one number.
        check(unsafe { sys::mla_get_faults(self.0, &mut faults) })?;
        Ok(faults)
    }

    /// Lowers those bits.
    pub fn clear_faults(&self, faults: sys::mla_fault) -> Result<()> {
        // SAFETY: the context is alive.
        check(unsafe { sys::mla_clear_faults(self.0, faults) })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _ = self.default_stream().synchronize();
        // SAFETY: its buffers and streams are gone, and whoever queued a call on another stream has
        // waited for it.
        unsafe { sys::mla_context_destroy(self.0) }
    }
}
