// Hot calls that Go inlines or devirtualizes only with a profile. It imports nothing, to build fast.
package main

type mixer interface{ mix(value uint64) uint64 }

type shifter struct{ count uint64 }
type adder struct{ step uint64 }

func (s *shifter) mix(value uint64) uint64 {
	for i := uint64(0); i < s.count; i++ {
		value ^= scramble(value) >> 3
	}
	return value
}

func (a *adder) mix(value uint64) uint64 { return value + a.step }

// It has no frame, and exceeds the default inlining budget.
func scramble(value uint64) uint64 {
	value = (value^value>>30)*0xbf58476d1ce4e5b9 + (value^value>>7)*3 + (value^value<<9)*5
	value = (value^value>>27)*0x94d049bb133111eb + (value^value>>5)*7 + (value^value<<3)*9
	value = (value^value>>29)*0xbf58476d1ce4e5b9 + (value^value>>6)*3 + (value^value<<8)*5
	value = (value^value>>26)*0x94d049bb133111eb + (value^value>>4)*7 + (value^value<<2)*9
	return value ^ value>>31
}

var mixers = []mixer{&shifter{2}, &adder{1}}
var result uint64 = 1

func main() {
	for i := 0; i < 5_000_000; i++ {
		result = mixers[0].mix(result)
	}
}
