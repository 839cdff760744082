// Spends its time in inlined functions of the standard library.
package main

import (
	"encoding/binary"
	"math/bits"
	"os"
	"sync"
)

func decode(data []byte, offset int) uint64 {
	return bits.Reverse64(binary.BigEndian.Uint64(data[offset:])) // hot
}

func main() {
	data := make([]byte, len(os.Args)*100000)
	var total uint64
	var lock sync.Mutex
	for offset := 0; offset+8 < len(data); offset++ {
		lock.Lock()
		total += decode(data, offset)
		lock.Unlock()
	}
	println(total)
}
