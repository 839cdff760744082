// Spends its time in one inlined call chain and in one plain function.
package main

var sum int

func inner(value int) int {
	return value*value + sum/(value+1)
}

func middle(value int) int {
	return inner(value) ^ inner(value+3)
}

//go:noinline
func spin(count int) {
	for index := 0; index < count; index++ {
		sum += middle(index)
	}
}

func main() {
	spin(2e7)
}
