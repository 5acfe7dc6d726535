package mla

import (
	"errors"
	"fmt"
	"reflect"
	"runtime"
	"strings"
	"sync"
	"testing"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func expect(t *testing.T, got, wanted any) {
	t.Helper()
	if !reflect.DeepEqual(got, wanted) {
		t.Errorf("got %v, wanted %v", got, wanted)
	}
}

func open(t *testing.T, args *ContextArgs) *Context {
	context := must(NewContext(args))
	t.Cleanup(context.Close)
	return context
}

func onDevice[T Number](t *testing.T, context *Context, values ...T) Address {
	address := must(Upload(context, values))
	t.Cleanup(func() { expect(t, context.Free(address), nil) })
	return address
}

func TestEachGoroutineGetsItsOwnMessage(t *testing.T) {
	var group sync.WaitGroup
	for device := int32(1); device <= 64; device++ {
		group.Add(1)
		go func(device int32) {
			defer group.Done()
			for turn := 0; turn < 200; turn++ {
				_, err := NewContext(&ContextArgs{Backend: BackendCpu, Device: device})
				var failure *Error
				if !errors.As(err, &failure) || failure.Status != ErrorNoDevice ||
					!strings.Contains(err.Error(), fmt.Sprintf("device is %d;", device)) {
					t.Errorf("device %d: %v", device, err)
				}
				runtime.Gosched()
			}
		}(device)
	}
	group.Wait()
}

func TestAClosedContextFails(t *testing.T) {
	context := open(t, &ContextArgs{Backend: BackendCpu, CpuThreads: 3})
	expect(t, must(context.Device()).ComputeUnits, 3)
	expect(t, must(DeviceCount(BackendCpu)), 1)
	context.Close()
	if _, err := context.Malloc(1); err == nil {
		t.Error("it allocated")
	}
}

func TestAKernelCanBeForced(t *testing.T) {
	context := open(t, &ContextArgs{Backend: BackendCpu})
	kernels := must(context.Kernels())
	args := &AttentionArgs{Batch: 1, Heads: 1, Keys: &Keys{Format: FormatBf16, DQk: 64}}
	for _, kernel := range kernels {
		if kernel.Serves == OperatorAttention {
			args.Kernel = kernel.Name
		}
	}
	expect(t, must(context.PrefillQuery(args)).Kernel.String(), "cpu_portable")
}

// The structs are three deep, which cgo allows only if they are pinned.
func TestAppendsAndAttendsToTwoCaches(t *testing.T) {
	const one, two, three = uint16(0x3f80), uint16(0x4000), uint16(0x4040)
	context := open(t, nil)
	stream := must(context.NewStream())
	cache := &Cache{Format: FormatBf16, NumPages: 2, PageSize: 1, DQk: 1, Data: onDevice[uint16](t, context, 0, 0)}
	keys := &AppendArgs{Cache: cache, Tokens: 3, Slots: onDevice[int32](t, context, 1, 0, 2), Keys: onDevice(t, context, one, three, three)}
	expect(t, context.CacheAppend(keys, stream), nil)

	slot := func(index int32) *Selection { return &Selection{Topk: 1, Indices: onDevice(t, context, index)} }
	args := &AttentionArgs{
		Batch: 1, Heads: 1, Q: onDevice[uint16](t, context, 0), Out: onDevice[uint16](t, context, 0),
		Cache: cache, Selection: slot(0), Second: &SecondCache{Cache: cache, Selection: slot(1)},
	}
	args.WorkspaceBytes = must(context.DecodeQuery(args)).WorkspaceBytes
	args.Workspace = onDevice(t, context, make([]uint8, args.WorkspaceBytes)...)
	expect(t, context.Decode(args, stream), nil)
	out := []uint16{0}
	expect(t, Read(context, out, args.Out, stream), nil)
	expect(t, out[0], two)
	expect(t, must(context.Faults()), FaultSlot)
	expect(t, context.ClearFaults(FaultSlot), nil)
	expect(t, must(context.Faults()), Fault(0))
	expect(t, context.DestroyStream(stream), nil)
}

func TestMerges(t *testing.T) {
	context := open(t, nil)
	state := func(value float32) *States {
		return &States{Format: FormatFp32, Out: onDevice(t, context, value), Lse: onDevice[float32](t, context, 0)}
	}
	args := &MergeArgs{Batch: 1, Heads: 1, DV: 1, Out: onDevice[float32](t, context, 0)}
	expect(t, context.Merge(args, []*States{state(1), state(5)}, nil), nil)
	out := []float32{0}
	expect(t, Read(context, out, args.Out, nil), nil)
	expect(t, out[0], float32(3))
	if context.Merge(args, nil, nil) == nil || context.Merge(nil, nil, nil) == nil {
		t.Error("it merged nothing")
	}
}
