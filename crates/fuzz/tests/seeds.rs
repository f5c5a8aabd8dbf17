//! The fuzzer starts from inputs that reach the parsers.

use takeback_fuzz::TARGETS;

#[test]
fn every_seed_is_understood_and_noise_is_not() {
    for target in TARGETS {
        assert!((target.seeds)().iter().all(|seed| (target.read)(seed)), "{}", target.name);
        assert!(!(target.read)(b"\x01 noise"), "{}", target.name);
    }
}
