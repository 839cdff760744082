/* Moves 2 MiB of its text to anonymous memory, as programs do to get huge pages, and runs it.
   With an argument, it changes one byte of the copy. It prints a line once the text has moved,
   and runs for a second of CPU time, or for as long as its stdin is an empty pipe. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define SIZE (2 << 20)

/* The function has a huge page to itself, so that main() stays mapped. */
__attribute__((aligned(SIZE), noinline, section(".text.moved"))) void moved(void) {
    for (volatile int index = 0; index < 5000000; index++) {}
}
__asm__(".pushsection .text.moved\n.skip 2 << 20\n.popsection");

int main(int argc, char **argv) {
    char *text = (char *)moved, *copy = memcpy(malloc(SIZE), text, SIZE);
    mmap(text, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    madvise(text, SIZE, MADV_HUGEPAGE);
    copy[SIZE - 1] += argc - 1;
    memcpy(text, copy, SIZE);
    mprotect(text, SIZE, PROT_READ | PROT_EXEC);
    puts("moved");
    fflush(stdout);
    struct pollfd input = {0, POLLIN};
    while (clock() < CLOCKS_PER_SEC || !poll(&input, 1, 0)) moved();
    return 0;
}
