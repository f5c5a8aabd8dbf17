//! All that depends on the processor, but for the agent's own code. Only x86-64 has snapshots.

use serde::{Deserialize, Serialize};
use takeback_wire::ImageError;

use crate::Result;

pub(crate) const PAGE: u64 = 4096;
/// The end of a process's addresses.
pub(crate) const ADDRESSES: u64 = 1 << 47;
/// Between the heap of a program and its libraries, where Linux puts nothing by itself.
pub(crate) const FREE_ADDRESS: u64 = 0x6700_0000_0000;
pub(crate) const ELF_MACHINE: u16 = 62;
pub(crate) const NEAR_JUMP_BYTES: usize = 5;
pub(crate) const FAR_JUMP_BYTES: usize = 12;
/// `mov rax, -ENOSYS; ret`, on which libc makes the system call itself.
pub(crate) const RETURN_NOT_IMPLEMENTED: [u8; 8] = [0x48, 0xc7, 0xc0, 0xda, 0xff, 0xff, 0xff, 0xc3];

/// Libraries choose their instructions when they are loaded, and never ask again.
#[derive(Serialize, Deserialize)]
pub struct Processor {
    architecture: String,
    page_size: u64,
    features: Vec<String>,
}

impl Processor {
    pub fn of_this_machine() -> Self {
        Self {
            architecture: std::env::consts::ARCH.to_owned(),
            page_size: rustix::param::page_size() as u64,
            features: features().into_iter().map(str::to_owned).collect(),
        }
    }

    pub(crate) fn require_same_kind(&self) -> Result<()> {
        let Self { architecture, page_size, .. } = Self::of_this_machine();
        if self.architecture != architecture {
            let theirs = self.architecture.clone();
            return Err(ImageError::OtherProcessor { theirs, ours: architecture });
        }
        if self.page_size != page_size {
            return Err(ImageError::OtherPageSize { theirs: self.page_size, ours: page_size });
        }
        Ok(())
    }

    pub(crate) fn require_features(&self, ours: &Self) -> Result<()> {
        let lacking = self.features.iter().filter(|name| !ours.features.contains(name));
        let names: Vec<_> = lacking.cloned().collect();
        if !names.is_empty() {
            return Err(ImageError::MissingFeatures { names });
        }
        // The loader has sized its room for registers, and would now save more than fit there.
        let is_new = |name: &String| ours.features.contains(name) && !self.features.contains(name);
        match ["avx", "avx512f", "apx_f"].map(str::to_owned).into_iter().find(is_new) {
            Some(feature) => Err(ImageError::MoreRegisters { feature }),
            None => Ok(()),
        }
    }
}

/// Both are offsets from the same address.
pub(crate) fn near_jump(from: u32, to: u32) -> [u8; NEAR_JUMP_BYTES] {
    let [a, b, c, d] = to.wrapping_sub(from).wrapping_sub(NEAR_JUMP_BYTES as u32).to_le_bytes();
    [0xe9, a, b, c, d]
}

/// `mov rax, to; jmp rax`
pub(crate) fn far_jump(to: u64) -> [u8; FAR_JUMP_BYTES] {
    let [a, b, c, d, e, f, g, h] = to.to_le_bytes();
    [0x48, 0xb8, a, b, c, d, e, f, g, h, 0xff, 0xe0]
}

/// The instructions that programs may use, by Linux's names. Those of the kernel and of
/// mitigations are left out, as a microcode update changes them.
#[cfg(target_arch = "x86_64")]
fn features() -> Vec<&'static str> {
    use std::arch::x86_64::__cpuid_count;

    /// A leaf, a subleaf, a register from EAX to EDX, and a name for each of some of its bits.
    type Word = (u32, u32, usize, &'static [(u32, &'static str)]);
    #[rustfmt::skip]
    const WORDS: [Word; 8] = [
        (1, 0, 2, &[(0, "pni"), (1, "pclmulqdq"), (9, "ssse3"), (12, "fma"), (13, "cx16"),
            (19, "sse4_1"), (20, "sse4_2"), (22, "movbe"), (23, "popcnt"), (25, "aes"),
            (27, "osxsave"), (28, "avx"), (29, "f16c"), (30, "rdrand")]),
        (7, 0, 1, &[(3, "bmi1"), (5, "avx2"), (8, "bmi2"), (11, "rtm"), (16, "avx512f"),
            (17, "avx512dq"), (18, "rdseed"), (19, "adx"), (21, "avx512ifma"), (28, "avx512cd"),
            (29, "sha_ni"), (30, "avx512bw"), (31, "avx512vl")]),
        (7, 0, 2, &[(1, "avx512vbmi"), (5, "waitpkg"), (6, "avx512_vbmi2"), (8, "gfni"), (9, "vaes"),
            (10, "vpclmulqdq"), (11, "avx512_vnni"), (12, "avx512_bitalg"), (14, "avx512_vpopcntdq")]),
        (7, 0, 3, &[(8, "avx512_vp2intersect"), (22, "amx_bf16"), (23, "avx512_fp16"),
            (24, "amx_tile"), (25, "amx_int8")]),
        (7, 1, 0, &[(0, "sha512"), (4, "avx_vnni"), (5, "avx512_bf16"), (21, "amx_fp16"), (23, "avx_ifma")]),
        (7, 1, 3, &[(4, "avx_vnni_int8"), (5, "avx_ne_convert"), (19, "avx10"), (21, "apx_f")]),
        (0xd, 1, 0, &[(1, "xsavec")]),
        (0x8000_0001, 0, 2, &[(5, "abm"), (6, "sse4a"), (11, "xop"), (16, "fma4")]),
    ];
    let mut names = Vec::new();
    for (leaf, subleaf, register, bits) in WORDS {
        if leaf <= __cpuid_count(leaf & 0x8000_0000, 0).eax {
            let found = __cpuid_count(leaf, subleaf);
            let word = [found.eax, found.ebx, found.ecx, found.edx][register];
            names.extend(bits.iter().filter(|(bit, _)| word >> bit & 1 == 1).map(|(_, name)| name));
        }
    }
    names
}

#[cfg(not(target_arch = "x86_64"))]
fn features() -> Vec<&'static str> {
    Vec::new()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(features: &[&str]) -> Processor {
        let features = features.iter().map(|name| (*name).to_owned()).collect();
        Processor { features, ..Processor::of_this_machine() }
    }

    #[test]
    fn a_machine_may_have_more_instructions_but_no_fewer_and_no_more_registers() {
        let saved = with(&["avx", "avx2"]);
        assert!(saved.require_features(&with(&["avx", "avx2", "gfni"])).is_ok());
        let error = saved.require_features(&with(&["avx"]));
        assert!(matches!(error, Err(ImageError::MissingFeatures { names }) if names == ["avx2"]));
        let error = saved.require_features(&with(&["avx", "avx2", "avx512f"]));
        assert!(
            matches!(error, Err(ImageError::MoreRegisters { feature }) if feature == "avx512f")
        );
    }
}
