//! A loop that makes the system calls that it reads from a socket.
//!
//! A clone runs it to be saved, and the restorer is nothing else. All knowledge of images is
//! therefore in the supervisor, which a later release replaces, and none in the saved process.
//! It uses no stack and no absolute address, so its bytes can be copied into a program.

use core::arch::global_asm;

use crate::protocol::Order;

/// The agent as a program's code. It reads descriptor 0, and its [`Buffer`] is the next page.
pub(crate) fn program() -> &'static [u8] {
    let (start, end) = (&raw const takeback_agent_program, &raw const takeback_agent_end);
    // SAFETY: both labels are in the one block of code below, which is readable and never changes.
    unsafe { core::slice::from_raw_parts(start, end as usize - start as usize) }
}

/// The latest command, and then the socket's number.
pub(crate) type Buffer = [usize; 9];

unsafe extern "C" {
    static takeback_agent_program: u8;
    static takeback_agent_end: u8;
    /// Runs the agent, and exits when the socket closes. Returns only in a process that was made
    /// from this one's memory, with the argument that [`takeback_agent_return`] was given there.
    pub(crate) fn takeback_agent_serve(buffer: &mut Buffer) -> usize;
    pub(crate) fn takeback_agent_return(argument: usize) -> !;
}

static mut STACK_POINTER: usize = 0;

global_asm!(
    ".pushsection .text.takeback_agent, \"ax\"",
    ".globl takeback_agent_serve, takeback_agent_return, takeback_agent_program, takeback_agent_end",
    ".hidden takeback_agent_serve, takeback_agent_return, takeback_agent_program, takeback_agent_end",
    "takeback_agent_return:",
    "mov rsp, [rip + {stack}]",
    "ldmxcsr [rsp]; fldcw [rsp + 4]",
    "pop rax; pop r15; pop r14; pop r13; pop r12; pop rbx; pop rbp",
    "mov rax, rdi",
    "ret",
    "takeback_agent_serve:",
    "push rbp; push rbx; push r12; push r13; push r14; push r15; push rax",
    "stmxcsr [rsp]; fnstcw [rsp + 4]",
    "mov [rip + {stack}], rsp",
    "mov rbx, rdi",
    "jmp 2f",
    "takeback_agent_program:",
    "lea rbx, [rip + 4096]",
    "and rbx, -4096",
    // Reads a command.
    "2: xor eax, eax; mov rsi, rbx; mov edx, 64",
    "lea r14, [rip + 3f]",
    "jmp 5f",
    "3: mov rax, [rbx + 8]; mov rdi, [rbx + 16]; mov rsi, [rbx + 24]; mov rdx, [rbx + 32]",
    "mov r10, [rbx + 40]; mov r8, [rbx + 48]; mov r9, [rbx + 56]",
    "lea r14, [rip + 2b]",
    "cmp byte ptr [rbx], {transfer}; jne 9f",
    "test edi, edi; js 5f",
    "mov r13, rax; jmp 6f",
    "9: cmp byte ptr [rbx], {jump}; jne 4f",
    "jmp rax",
    "4: syscall",
    "cmp byte ptr [rbx], {attempt}; je 2b",
    "cmp byte ptr [rbx], {ask}; je 8f",
    "cmp rax, -4095; jb 2b",
    "lea r14, [rip + 7f]",
    // Answers with the command's first word and the result.
    "8: mov [rbx + 8], rax; mov eax, 1; mov rsi, rbx; mov edx, 16",
    // Reads or writes, as RAX says, all RDX bytes at RSI. Goes on at R14.
    "5: mov r13, rax; mov edi, [rbx + 64]",
    "6: mov rax, r13",
    "syscall",
    "test rax, rax; jle 7f",
    "add rsi, rax; sub rdx, rax; jnz 6b",
    "jmp r14",
    "7: mov eax, {exit}; xor edi, edi",
    "syscall",
    "takeback_agent_end:",
    ".popsection",
    stack = sym STACK_POINTER,
    transfer = const Order::Transfer as u8,
    jump = const Order::Jump as u8,
    attempt = const Order::Attempt as u8,
    ask = const Order::Ask as u8,
    exit = const crate::sys::number::EXIT_GROUP,
);
