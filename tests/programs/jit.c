// Runs two generated functions at one address, and describes them in a buffered jitdump.
// With the argument "memfd", the code is in a shared mapping of a memfd.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

// sub $24,%rsp; 1: dec %rdi; jnz 1b; add $24,%rsp; ret
static const unsigned char CODE[16] = {0x48, 0x83, 0xec, 0x18, 0x48, 0xff, 0xcf, 0x75,
                                       0xfb, 0x48, 0x83, 0xc4, 0x18, 0xc3};
// A CIE, and an FDE whose CFA is rsp+32 from offset 4 to offset 13.
static const unsigned char EH_FRAME[48] = {
    20, 0, 0, 0, 0,  0, 0, 0, 1,    'z',  'R',  0,    1,  0x78, 16, 1, 0x1b, 0x0c, 7,    8,  0x90, 1,    0, 0,
    20, 0, 0, 0, 28, 0, 0, 0, 0xd0, 0xff, 0xff, 0xff, 16, 0,    0,  0, 0,    0x44, 0x0e, 32, 0x49, 0x0e, 8, 0};
static FILE *dump;

static uint64_t read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

static void write_prefix(uint32_t kind, uint32_t body_size) {
    uint64_t prefix[] = {kind | (16ull + body_size) << 32, read_clock(CLOCK_MONOTONIC)};
    fwrite(prefix, sizeof prefix, 1, dump);
}

static void describe_code(void *code, const char *name, uint64_t index) {
    uint64_t unwinding[] = {sizeof EH_FRAME, 0, 0};
    write_prefix(4, sizeof unwinding + sizeof EH_FRAME);
    fwrite(unwinding, sizeof unwinding, 1, dump);
    fwrite(EH_FRAME, sizeof EH_FRAME, 1, dump);
    uint64_t load[] = {getpid() * 0x100000001ull, (uint64_t)code, (uint64_t)code, sizeof CODE, index};
    write_prefix(0, sizeof load + strlen(name) + 1 + sizeof CODE);
    fwrite(load, sizeof load, 1, dump);
    fwrite(name, strlen(name) + 1, 1, dump);
    fwrite(CODE, sizeof CODE, 1, dump);
}

__attribute__((noinline)) void run_code(void (*code)(long), uint64_t duration) {
    for (uint64_t end = read_clock(CLOCK_MONOTONIC) + duration; read_clock(CLOCK_MONOTONIC) < end;)
        code(1000000);
}

int main(int argc, char **argv) {
    char path[64];
    sprintf(path, "jit-%d.dump", getpid());
    dump = fopen(path, "w+");
    mmap(0, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, fileno(dump), 0);
    uint64_t header[] = {0x14A695444, 40 | 62ull << 32, (uint64_t)getpid() << 32,
                         read_clock(CLOCK_REALTIME) / 1000, 0};
    fwrite(header, sizeof header, 1, dump);
    int memory = argc > 1 && !strcmp(argv[1], "memfd") ? memfd_create("code", 0) : -1;
    if (memory >= 0 && ftruncate(memory, 4096))
        return 1;
    void *code = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC,
                      memory < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, memory, 0);
    memcpy(code, CODE, sizeof CODE);
    describe_code(code, "first", 1);
    fflush(dump);
    run_code(code, 200000000);
    // This record is still in the buffer when the recorder first commits.
    describe_code(code, "second", 2);
    prctl(PR_SET_NAME, "second");
    run_code(code, 1100000000);
    return fclose(dump);
}
