package mla

// #include <mla/mla.h>
import "C"

import (
	"runtime"
	"unsafe"
)

// Needs is what a call needs, and what would run it.
type Needs struct {
	PlanBytes      uint64
	WorkspaceBytes uint64
	Kernel         KernelName
	Declined       string // a line for each faster kernel that declined
}

func (args *AttentionArgs) inC(pins *runtime.Pinner) *C.mla_attention_args {
	return (*C.mla_attention_args)(unsafe.Pointer(args.pinned(pins)))
}

func (c *Context) query(ask func(*runtime.Pinner, *C.mla_call_info) C.mla_status) (needs Needs, err error) {
	err = c.call(func(pins *runtime.Pinner) C.mla_status {
		info := C.mla_call_info{struct_size: C.sizeof_mla_call_info}
		status := ask(pins, &info)
		needs = Needs{uint64(info.plan_bytes), uint64(info.workspace_bytes), KernelName{info.kernel}, C.GoString(info.declined)}
		return status
	})
	return
}

// DecodeQuery is mla_decode_query.
func (c *Context) DecodeQuery(args *AttentionArgs) (Needs, error) {
	return c.query(func(pins *runtime.Pinner, info *C.mla_call_info) C.mla_status {
		return C.mla_decode_query(c.handle, args.inC(pins), info)
	})
}

// PrefillQuery is mla_prefill_query.
func (c *Context) PrefillQuery(args *AttentionArgs) (Needs, error) {
	return c.query(func(pins *runtime.Pinner, info *C.mla_call_info) C.mla_status {
		return C.mla_prefill_query(c.handle, args.inC(pins), info)
	})
}

// GetSchedMeta queues mla_get_sched_meta.
func (c *Context) GetSchedMeta(args *AttentionArgs, stream Stream) error {
	return c.call(func(pins *runtime.Pinner) C.mla_status {
		return C.mla_get_sched_meta(c.handle, args.inC(pins), unsafe.Pointer(stream))
	})
}

// Decode queues mla_decode.
func (c *Context) Decode(args *AttentionArgs, stream Stream) error {
	return c.call(func(pins *runtime.Pinner) C.mla_status {
		return C.mla_decode(c.handle, args.inC(pins), unsafe.Pointer(stream))
	})
}

// Prefill queues mla_prefill.
func (c *Context) Prefill(args *AttentionArgs, stream Stream) error {
	return c.call(func(pins *runtime.Pinner) C.mla_status {
		return C.mla_prefill(c.handle, args.inC(pins), unsafe.Pointer(stream))
	})
}

// CacheAppend queues mla_cache_append.
func (c *Context) CacheAppend(args *AppendArgs, stream Stream) error {
	return c.call(func(pins *runtime.Pinner) C.mla_status {
		return C.mla_cache_append(c.handle, (*C.mla_append_args)(unsafe.Pointer(args.pinned(pins))), unsafe.Pointer(stream))
	})
}

// CacheGather queues mla_cache_gather.
func (c *Context) CacheGather(args *GatherArgs, stream Stream) error {
	return c.call(func(pins *runtime.Pinner) C.mla_status {
		return C.mla_cache_gather(c.handle, (*C.mla_gather_args)(unsafe.Pointer(args.pinned(pins))), unsafe.Pointer(stream))
	})
}

// pinnedList returns the length and the start of an array of pointers that C can follow.
func pinnedList[T any](given []*T, pin func(*T, *runtime.Pinner) *T, pins *runtime.Pinner) (int32, **T) {
	if len(given) == 0 {
		return 0, nil
	}
	list := make([]*T, len(given))
	for index, each := range given {
		list[index] = pin(each, pins)
	}
	pins.Pin(&list[0])
	return int32(len(list)), &list[0]
}

// Merge queues mla_merge of the inputs.
func (c *Context) Merge(args *MergeArgs, inputs []*States, stream Stream) error {
	return c.call(func(pins *runtime.Pinner) C.mla_status {
		own := args.pinned(pins)
		if own != nil {
			own.inputs, own.states = pinnedList(inputs, (*States).pinned, pins)
		}
		return C.mla_merge(c.handle, (*C.mla_merge_args)(unsafe.Pointer(own)), unsafe.Pointer(stream))
	})
}
