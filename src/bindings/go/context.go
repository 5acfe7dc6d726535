// Package mla binds libmla: Multi-head Latent Attention for inference servers. mla.h is the manual
// of every struct, and the zero of an optional field is its default.
//
// Device memory is an Address, which Go's collector neither follows nor moves. The library cannot
// check that it is as large as a call's shapes say.
package mla

// #cgo pkg-config: mla
// #include <mla/mla.h>
import "C"

import (
	"runtime"
	"sync"
	"unsafe"
)

// Error is a failed call, which has left its outputs untouched.
type Error struct {
	Status  Status
	Message string
}

func (e *Error) Error() string {
	return C.GoString(C.mla_status_name(C.mla_status(e.Status))) + ": " + e.Message
}

// The library keeps its messages for each thread, so the goroutine must stay on one to read them.
func onOneThread(call func() C.mla_status) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if status := Status(call()); status != Ok {
		return &Error{status, C.GoString(C.mla_last_error())}
	}
	return nil
}

// DeviceCount is 1 for the CPU, and 0 for a platform that is not built or has no driver.
func DeviceCount(backend Backend) (int, error) {
	var count C.int32_t
	err := onOneThread(func() C.mla_status { return C.mla_get_device_count(C.mla_backend(backend), &count) })
	return int(count), err
}

// Context is one device of one back end. Goroutines may share it.
type Context struct {
	inUse  sync.RWMutex
	handle *C.mla_context
}

// NewContext takes nil for the first GPU if there is one, and else the CPU.
func NewContext(args *ContextArgs) (*Context, error) {
	var pins runtime.Pinner
	defer pins.Unpin()
	var handle *C.mla_context
	given := (*C.mla_context_args)(unsafe.Pointer(args.pinned(&pins)))
	if err := onOneThread(func() C.mla_status { return C.mla_context_create(given, &handle) }); err != nil {
		return nil, err
	}
	return &Context{handle: handle}, nil
}

// Close comes after the context's queued work has finished and its memory has been freed. Later
// calls fail.
func (c *Context) Close() {
	c.inUse.Lock()
	defer c.inUse.Unlock()
	C.mla_context_destroy(c.handle)
	c.handle = nil
}

// Whatever the call pins stays so until it returns.
func (c *Context) call(body func(pins *runtime.Pinner) C.mla_status) error {
	var pins runtime.Pinner
	defer pins.Unpin()
	c.inUse.RLock()
	defer c.inUse.RUnlock()
	return onOneThread(func() C.mla_status { return body(&pins) })
}

// Device is what a context runs on.
type Device struct {
	Backend      Backend
	Name         string
	Architecture string
	ComputeUnits int
	MemoryBytes  uint64
}

// Device describes the context's device.
func (c *Context) Device() (device Device, err error) {
	err = c.call(func(*runtime.Pinner) C.mla_status {
		info := C.mla_device_info{struct_size: C.sizeof_mla_device_info}
		status := C.mla_get_device_info(c.handle, &info)
		device = Device{Backend(info.backend), C.GoString(info.name), C.GoString(info.architecture),
			int(info.compute_units), uint64(info.memory_bytes)}
		return status
	})
	return
}

// KernelName comes from Kernels or a query, and forces that kernel on a call.
type KernelName struct{ static *C.char }

func (name KernelName) String() string { return C.GoString(name.static) }

// Kernel is a row of the kernel table.
type Kernel struct {
	Name        KernelName
	Unavailable string // why the context cannot run it, or ""
	Serves      Operator
}

// Kernels lists those of this build, each operator's fastest first.
func (c *Context) Kernels() (kernels []Kernel, err error) {
	err = c.call(func(*runtime.Pinner) (status C.mla_status) {
		info := C.mla_kernel_info{struct_size: C.sizeof_mla_kernel_info}
		for index := C.int32_t(0); index < C.mla_kernel_count(); index++ {
			if status = C.mla_get_kernel_info(c.handle, index, &info); status != C.MLA_OK {
				break
			}
			kernels = append(kernels, Kernel{KernelName{info.name}, C.GoString(info.unavailable), Operator(info.serves)})
		}
		return
	})
	return
}

// Faults gives the bits raised so far. It does not wait for queued calls.
func (c *Context) Faults() (Fault, error) {
	var faults C.uint32_t
	err := c.call(func(*runtime.Pinner) C.mla_status { return C.mla_get_faults(c.handle, &faults) })
	return Fault(faults), err
}

// ClearFaults lowers those bits.
func (c *Context) ClearFaults(faults Fault) error {
	return c.call(func(*runtime.Pinner) C.mla_status { return C.mla_clear_faults(c.handle, C.uint32_t(faults)) })
}
