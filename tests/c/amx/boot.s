# A boot sector that enters 64-bit mode, enables the vector and tile registers, and calls the
# program that the emulator has placed at the address `program`.
        .set    page_tables, 0x1000
        .code16
        cli
        xor     %ax, %ax
        mov     %ax, %ds
        mov     %ax, %es
        mov     $page_tables, %di
        mov     $0x3000, %cx
        rep stosb
        # Three levels of tables map the first 4 MiB to themselves, in two large pages.
        movl    $page_tables + 0x1003, page_tables
        movl    $page_tables + 0x2003, page_tables + 0x1000
        movl    $0x000083, page_tables + 0x2000
        movl    $0x200083, page_tables + 0x2008
        mov     $page_tables, %eax
        mov     %eax, %cr3
        mov     $0x40620, %eax          # PAE, OSFXSR, OSXMMEXCPT and OSXSAVE
        mov     %eax, %cr4
        mov     $0xc0000080, %ecx       # the register EFER
        rdmsr
        or      $0x100, %eax            # long mode
        wrmsr
        lgdt    descriptors
        mov     $0x80000033, %eax       # paging, protection and the floating-point unit
        mov     %eax, %cr0
        ljmp    $8, $long_mode

        .code64
long_mode:
        xor     %ecx, %ecx
        xor     %edx, %edx
        mov     $0x600e7, %eax          # x87, SSE, AVX, AVX-512 and the tiles
        xsetbv
        mov     $0x400000, %esp
        call    program
        ud2                             # There is no handler, so this ends the emulation.

segments:
        .quad   0, 0x00209a0000000000   # none, and 64-bit code
descriptors:
        .word   descriptors - segments - 1
        .long   segments

        .org    510
        .word   0xaa55
