// Calls the library's functions for emulated.py, which lays their operands out in a file that both of them map.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

typedef int64_t I;
typedef struct { char name[64]; I integers[12]; double real; } Call;

// Arm passes integers and doubles in separate registers, and a function ignores those that it does not take.
typedef I (*Function)(I, I, I, I, I, I, I, I, I, I, I, I, double);

int main(int count, char **arguments) {  // the library, the file, its address and its size
    void *library = dlopen(arguments[1], RTLD_NOW), *address = (void *)atol(arguments[3]);
    if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
    if (mmap(address, atol(arguments[4]), PROT_READ | PROT_WRITE, MAP_SHARED, open(arguments[2], O_RDWR), 0) != address)
        return perror("cannot map the operands"), 1;
    for (Call call; fread(&call, sizeof call, 1, stdin);) {
        const I *i = call.integers;
        Function function = (Function)dlsym(library, call.name);
        I result = function(i[0], i[1], i[2], i[3], i[4], i[5], i[6], i[7], i[8], i[9], i[10], i[11], call.real);
        fwrite(&result, sizeof result, 1, stdout);
        fflush(stdout);
    }
}
