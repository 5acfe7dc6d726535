package mla

// #include <mla/prepare.h>
// #include <mla/scan.h>
// #include <mla/select.h>
// #include <mla/vsa.h>
import "C"

import (
	"runtime"
	"unsafe"
)

// Prepare queues mla_prepare of the transforms.
func (c *Context) Prepare(args *PrepareArgs, transforms []*Transform, stream Stream) error {
	return c.call(func(pins *runtime.Pinner) C.mla_status {
		return C.mla_prepare(c.handle, args.inC(transforms, pins), unsafe.Pointer(stream))
	})
}

// PrefillAndPrepare queues mla_prefill_and_prepare, whose epilogue has the one transform.
func (c *Context) PrefillAndPrepare(attention *AttentionArgs, epilogue *PrepareArgs, transform *Transform, stream Stream) error {
	return c.call(func(pins *runtime.Pinner) C.mla_status {
		return C.mla_prefill_and_prepare(c.handle, attention.inC(pins), epilogue.inC([]*Transform{transform}, pins), unsafe.Pointer(stream))
	})
}

func (args *PrepareArgs) inC(transforms []*Transform, pins *runtime.Pinner) *C.mla_prepare_args {
	own := args.pinned(pins)
	if own != nil {
		own.count, own.transforms = pinnedList(transforms, (*Transform).pinned, pins)
	}
	return (*C.mla_prepare_args)(unsafe.Pointer(own))
}

// Topk queues mla_topk.
func (c *Context) Topk(args *TopkArgs, stream Stream) error {
	return c.call(func(pins *runtime.Pinner) C.mla_status {
		return C.mla_topk(c.handle, (*C.mla_topk_args)(unsafe.Pointer(args.pinned(pins))), unsafe.Pointer(stream))
	})
}

// SelectQuery is mla_select_query.
func (c *Context) SelectQuery(args *SelectArgs) (Needs, error) {
	return c.query(func(pins *runtime.Pinner, info *C.mla_call_info) C.mla_status {
		return C.mla_select_query(c.handle, (*C.mla_select_args)(unsafe.Pointer(args.pinned(pins))), info)
	})
}

// Select queues mla_select.
func (c *Context) Select(args *SelectArgs, stream Stream) error {
	return c.call(func(pins *runtime.Pinner) C.mla_status {
		return C.mla_select(c.handle, (*C.mla_select_args)(unsafe.Pointer(args.pinned(pins))), unsafe.Pointer(stream))
	})
}

// VsaQuery is mla_vsa_query.
func (c *Context) VsaQuery(args *VsaArgs) (Needs, error) {
	return c.query(func(pins *runtime.Pinner, info *C.mla_call_info) C.mla_status {
		return C.mla_vsa_query(c.handle, (*C.mla_vsa_args)(unsafe.Pointer(args.pinned(pins))), info)
	})
}

// Vsa queues mla_vsa.
func (c *Context) Vsa(args *VsaArgs, stream Stream) error {
	return c.call(func(pins *runtime.Pinner) C.mla_status {
		return C.mla_vsa(c.handle, (*C.mla_vsa_args)(unsafe.Pointer(args.pinned(pins))), unsafe.Pointer(stream))
	})
}

// ScanQuery is mla_scan_query.
func (c *Context) ScanQuery(args *ScanArgs) (Needs, error) {
	return c.query(func(pins *runtime.Pinner, info *C.mla_call_info) C.mla_status {
		return C.mla_scan_query(c.handle, (*C.mla_scan_args)(unsafe.Pointer(args.pinned(pins))), info)
	})
}

// Scan queues mla_scan.
func (c *Context) Scan(args *ScanArgs, stream Stream) error {
	return c.call(func(pins *runtime.Pinner) C.mla_status {
		return C.mla_scan(c.handle, (*C.mla_scan_args)(unsafe.Pointer(args.pinned(pins))), unsafe.Pointer(stream))
	})
}
