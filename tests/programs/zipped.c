/* Maps libraries from inside a zip file, as Android's loader does, and calls a function of each.
   Usage: zipped ZIP [TEXT_OFFSET TEXT_SIZE FUNCTION_OFFSET]... */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>

int main(int argc, char **argv) {
    int descriptor = open(argv[1], O_RDONLY);
    for (int index = 2; index + 2 < argc; index += 3) {
        long offset = atol(argv[index]), size = atol(argv[index + 1]);
        char *text = mmap(0, size, PROT_READ | PROT_EXEC, MAP_PRIVATE, descriptor, offset);
        if (text == MAP_FAILED) return 1;
        ((void (*)(void))(text + atol(argv[index + 2]) - offset))();
    }
    return 0;
}
