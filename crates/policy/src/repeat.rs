//! Bounded loops.

use core::ops::ControlFlow;

/// `bpf_loop` does nothing when asked for more turns than this.
const TURNS_MAX: u32 = 1 << 23;

/// Calls `body` with 0, 1, 2 and so on, `times` times (at most 2²³) or until it breaks.
///
/// In eBPF this is `bpf_loop`, because the kernel's verifier walks an ordinary loop turn by turn and
/// gives up on a long one. For its sake, keep what changes between turns in the scratch area and
/// not in captured variables. The sandbox takes either kind of loop.
#[inline(always)]
pub fn repeat<F: FnMut(u32) -> ControlFlow<()>>(times: u32, body: F) {
    run(times.min(TURNS_MAX), body);
}

#[cfg(not(target_arch = "bpf"))]
#[inline(always)]
fn run<F: FnMut(u32) -> ControlFlow<()>>(times: u32, body: F) {
    let _ = (0..times).try_for_each(body);
}

#[cfg(target_arch = "bpf")]
#[inline(always)]
#[expect(unsafe_code, reason = "a helper is called through its number")]
fn run<F: FnMut(u32) -> ControlFlow<()>>(times: u32, mut body: F) {
    const BPF_LOOP: usize = 181;
    type Callback<F> = extern "C" fn(u64, &mut F) -> u64;
    type Helper<F> = extern "C" fn(u32, Callback<F>, &mut F, u64) -> i64;

    extern "C" fn turn<F: FnMut(u32) -> ControlFlow<()>>(index: u64, body: &mut F) -> u64 {
        // The verifier must see that this is 0 or 1.
        crate::wrap::wrap::<2>(body(index as u32).is_break().into()) as u64
    }

    // SAFETY: on eBPF, calling a helper's number calls that helper. This is `bpf_loop`'s
    // signature, and it passes `body` only to `turn`, one call at a time, before it returns.
    let bpf_loop = unsafe { core::mem::transmute::<usize, Helper<F>>(BPF_LOOP) };
    bpf_loop(times, turn::<F>, &mut body, 0);
}
