package mla

// #include <mla/backward.h>
import "C"

import (
	"runtime"
	"unsafe"
)

// PrefillBackwardQuery is mla_prefill_backward_query.
func (c *Context) PrefillBackwardQuery(args *PrefillBackwardArgs) (Needs, error) {
	return c.query(func(pins *runtime.Pinner, info *C.mla_call_info) C.mla_status {
		return C.mla_prefill_backward_query(c.handle, (*C.mla_prefill_backward_args)(unsafe.Pointer(args.pinned(pins))), info)
	})
}

// PrefillBackward queues mla_prefill_backward.
func (c *Context) PrefillBackward(args *PrefillBackwardArgs, stream Stream) error {
	return c.call(func(pins *runtime.Pinner) C.mla_status {
		return C.mla_prefill_backward(c.handle, (*C.mla_prefill_backward_args)(unsafe.Pointer(args.pinned(pins))), unsafe.Pointer(stream))
	})
}

// VsaBackwardQuery is mla_vsa_backward_query.
func (c *Context) VsaBackwardQuery(args *VsaBackwardArgs) (Needs, error) {
	return c.query(func(pins *runtime.Pinner, info *C.mla_call_info) C.mla_status {
		return C.mla_vsa_backward_query(c.handle, (*C.mla_vsa_backward_args)(unsafe.Pointer(args.pinned(pins))), info)
	})
}

// VsaBackward queues mla_vsa_backward.
func (c *Context) VsaBackward(args *VsaBackwardArgs, stream Stream) error {
	return c.call(func(pins *runtime.Pinner) C.mla_status {
		return C.mla_vsa_backward(c.handle, (*C.mla_vsa_backward_args)(unsafe.Pointer(args.pinned(pins))), unsafe.Pointer(stream))
	})
}

// ScanBackwardQuery is mla_scan_backward_query.
func (c *Context) ScanBackwardQuery(args *ScanBackwardArgs) (Needs, error) {
	return c.query(func(pins *runtime.Pinner, info *C.mla_call_info) C.mla_status {
		return C.mla_scan_backward_query(c.handle, (*C.mla_scan_backward_args)(unsafe.Pointer(args.pinned(pins))), info)
	})
}

// ScanBackward queues mla_scan_backward.
func (c *Context) ScanBackward(args *ScanBackwardArgs, stream Stream) error {
	return c.call(func(pins *runtime.Pinner) C.mla_status {
		return C.mla_scan_backward(c.handle, (*C.mla_scan_backward_args)(unsafe.Pointer(args.pinned(pins))), unsafe.Pointer(stream))
	})
}
