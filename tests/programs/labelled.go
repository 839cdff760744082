// Writes a CPU profile with labels and inlined code, and a heap profile.
package main

import (
	"context"
	"os"
	"runtime"
	"runtime/pprof"
	"time"
)

var total uint64
var kept [][]byte

func scramble(x uint64) uint64 {
	for i := 0; i < 1000; i++ {
		x = x*x + 12345
	}
	return x
}

//go:noinline
func spin(length time.Duration) {
	for start := time.Now(); time.Since(start) < length; {
		total = scramble(total)
	}
}

func main() {
	runtime.MemProfileRate = 1
	cpu, _ := os.Create("cpu.pb.gz")
	pprof.StartCPUProfile(cpu)
	for _, tenant := range []string{"red", "blue"} {
		pprof.Do(context.Background(), pprof.Labels("tenant", tenant), func(context.Context) {
			spin(250 * time.Millisecond)
			kept = append(kept, make([]byte, 1<<20))
		})
	}
	pprof.StopCPUProfile()
	runtime.GC()
	heap, _ := os.Create("heap.pb.gz")
	pprof.WriteHeapProfile(heap)
}
