/* All that main.c needs from the board. board.c has it for qemu's mps2-an386, a Cortex-M4F. */
#include <stdint.h>

void print(const char *text);
void print_number(uint32_t number);

/* The instructions since the start, to the nearest 40. It wraps after 671 million. Only qemu counts like this. */
uint32_t instructions(void);
