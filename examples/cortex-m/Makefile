# Runs a recurrent policy on an emulated Cortex-M4F. It needs rlserve, gcc-arm-none-eabi and qemu-system-arm.
RLSERVE ?= rlserve
CFLAGS := -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16 -O2 -Wall -Wextra -ffreestanding -nostdlib

.PHONY: run
run: build/pole.elf
	qemu-system-arm -M mps2-an386 -nographic -monitor none -serial none -semihosting -icount shift=0 -kernel $<

build/pole.elf: main.c board.c build/pole.c board.h board.ld
	arm-none-eabi-gcc $(CFLAGS) -Ibuild -T board.ld $(filter %.c,$^) -o $@

build/pole.c: pole.onnx
	$(RLSERVE) compile $< -o build
