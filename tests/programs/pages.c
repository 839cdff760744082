/* Causes an exact number of page faults in touch(), as its arguments say, one after another:
 *   touch N, thread N, fork N   N faults here, in a new thread or in a new process
 *   jit N                       N faults in a copy of touch(), whose address is printed
 *   exec PROGRAM                run PROGRAM with the remaining arguments
 *   pause                       print the pid, and wait for a line
 *   stream                      keep faulting until there is a line, then print how often
 */
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

typedef void toucher(volatile char *, long, long);

__attribute__((noinline)) void touch(volatile char *memory, long pages, long page_size) {
    for (long i = 0; i < pages; i++) memory[i * page_size] = 1;
}

static toucher *volatile chosen = touch;

/* Takes any faults on touch()'s code and stack, so that they are not counted as its own. */
__attribute__((noinline)) void prepare(void) {
    volatile char room[256];
    for (int i = 0; i < 256; i++) room[i] = *(volatile char *)chosen;
}

__attribute__((noinline)) void *fault(void *count) {
    long pages = (long)count, page_size = getpagesize();
    char *memory = mmap(0, pages * page_size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    madvise(memory, pages * page_size, MADV_NOHUGEPAGE);
    prepare();
    chosen(memory, pages, page_size);
    munmap(memory, pages * page_size);
    return 0;
}

int main(int argc, char **argv) {
    setbuf(stdout, 0);
    for (char **word = argv + 1; *word; word++) {
        char *step = *word, line;
        if (!strcmp(step, "pause")) {
            printf("%d\n", getpid());
            if (read(0, &line, 1) != 1) return 1;
        } else if (!strcmp(step, "exec")) {
            return execv(word[1], word + 1);
        } else if (!strcmp(step, "stream")) {
            long total = 0;
            for (struct pollfd input = {0, POLLIN}; !poll(&input, 1, 1); total += 5) fault((void *)5);
            printf("%ld\n", total);
        } else if (!strcmp(step, "thread")) {
            pthread_t thread;
            pthread_create(&thread, 0, fault, (void *)atol(*++word));
            pthread_join(thread, 0);
        } else if (!strcmp(step, "fork")) {
            long pages = atol(*++word);
            if (!fork()) _exit(fault((void *)pages) != 0);
            wait(0);
        } else if (!strcmp(step, "jit")) {
            char *code = mmap(0, 256, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANON, -1, 0);
            memcpy(code, (void *)touch, 256);
            __builtin___clear_cache(code, code + 256);
            chosen = (toucher *)code;
            fault((void *)atol(*++word));
            chosen = touch;
            printf("%lx\n", (unsigned long)code);
        } else {
            fault((void *)atol(*++word));
        }
    }
    return 0;
}
