// The boot sector. It goes straight to 64-bit mode, with the first GiB mapped to itself, and jumps to system.c.
.code16
    cli
    xor %ax, %ax
    mov %ax, %ds
    mov %ax, %es
    mov $2, %al // Opens the gate A20.
    out %al, $0x92

    mov $0x1000, %di // Three levels of page tables, of which the last has pages of 2 MiB.
    mov $0x1800, %cx
    xor %ax, %ax
    rep stosw
    movl $0x2003, 0x1000
    movl $0x3003, 0x2000
    mov $0x3000, %di
    mov $0x83, %eax
    mov $512, %cx
1:  mov %eax, (%di)
    add $0x200000, %eax
    add $8, %di
    loop 1b
    mov $0x1000, %eax
    mov %eax, %cr3

    mov $0x40620, %eax // Long addresses, SSE and XSAVE.
    mov %eax, %cr4
    mov $0xc0000080, %ecx // Long mode and SYSCALL.
    rdmsr
    or $0x101, %eax
    wrmsr
    lgdt descriptor
    mov $0x80000033, %eax // Paging, protection and floating point.
    mov %eax, %cr0
    ljmp $8, $2f

.code64
2:  mov $16, %ax
    mov %ax, %ss
    fninit
    mov $0x1f0000, %esp
    mov $0x100000, %eax
    jmp *%rax

.align 8
segments: .quad 0, 0x00af9a000000ffff, 0x00cf92000000ffff
descriptor: .word 23
    .long segments
.org 510
.word 0xaa55
