//! An engine in eBPF maps, and the program that feeds it from the mailbox.

#![expect(unsafe_code, reason = "maps are reached through a helper")]

use core::cell::UnsafeCell;
use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use super::abi::{BATCH, Mailbox};
use super::engine::{Engine, Step};
use super::node::{Node, Slot};
use super::store::{State, Store};
use crate::abi::{BATCH_FRAMES, RawFrame};
use crate::eviction::cache::go_on_if;
use crate::eviction::{Cache, Policy};
use crate::wrap::wrap;

/// A run cannot be preempted, so it ends after this many steps: a few hundred microseconds.
const STEPS_MAX: u32 = 2048;
const BPF_MAP_TYPE_ARRAY: u32 = 2;
const BPF_F_MMAPABLE: u32 = 1 << 10;

/// The only way to part of a map's value: a `&'static mut T` without the bound on `T`.
pub(crate) struct Own<T>(NonNull<T>);

impl<T> Deref for Own<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: `Maps::open` made this from an exclusive reference that outlives the run.
        unsafe { self.0.as_ref() }
    }
}

impl<T> DerefMut for Own<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`, and this is borrowed exclusively.
        unsafe { self.0.as_mut() }
    }
}

/// The definition of an array map, as loaders read it from the `maps` section.
#[repr(transparent)]
pub struct Map(UnsafeCell<[u32; 7]>);

// SAFETY: the program never reads or writes a definition. It only passes its address.
unsafe impl Sync for Map {}

impl Map {
    const fn of<T>(flags: u32) -> Self {
        assert!(align_of::<T>() <= 8, "a map's values are aligned to 8 bytes");
        Self(UnsafeCell::new([BPF_MAP_TYPE_ARRAY, 4, size_of::<T>() as u32, 1, flags, 0, 0]))
    }

    /// For the policy and the engine's state.
    pub const fn state<P: Policy>() -> Self {
        Self::of::<(State<P::Data>, P)>(0)
    }

    /// For the folios.
    pub const fn nodes<P: Policy>() -> Self {
        Self::of::<Node<P::Data>>(0)
    }

    /// For the index.
    pub const fn buckets() -> Self {
        Self::of::<[Slot; 2]>(0)
    }

    /// For the mailbox.
    pub const fn mailbox() -> Self {
        Self::of::<Mailbox>(BPF_F_MMAPABLE)
    }

    /// For a pushdown function's frames.
    pub const fn frames() -> Self {
        Self::of::<RawFrame>(BPF_F_MMAPABLE)
    }

    /// The body of [`crate::abi::BATCH_PROGRAM`].
    #[inline(always)]
    pub fn each_frame(&self, [first, mask]: [u64; 2], call: impl Fn(*mut RawFrame) -> u64) -> u32 {
        crate::repeat(BATCH_FRAMES as u32, move |index| {
            let rest = mask >> (index % u64::BITS);
            if rest & 1 != 0 {
                call(self.entry((first as u32).wrapping_add(index)));
            }
            go_on_if(rest > 1)
        });
        0
    }

    #[inline(always)]
    fn entry<T>(&self, index: u32) -> *mut T {
        const BPF_MAP_LOOKUP_ELEM: usize = 1;
        type Helper<T> = extern "C" fn(*mut [u32; 7], &u32) -> *mut T;
        // SAFETY: on eBPF, calling a helper's number calls that helper, and this is its signature.
        let lookup = unsafe { core::mem::transmute::<usize, Helper<T>>(BPF_MAP_LOOKUP_ELEM) };
        lookup(self.0.get(), &index)
    }
}

/// The only way to a map of `T`.
pub(crate) struct Table<T>(&'static Map, PhantomData<T>);

impl<T> Table<T> {
    #[inline(always)]
    pub(super) fn get(&self, index: u32) -> Option<&T> {
        // SAFETY: by `Maps::open`, the entry is null or a valid `T` that only this table reaches.
        unsafe { self.0.entry::<T>(index).as_ref() }
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, index: u32) -> Option<&mut T> {
        // SAFETY: as in `get`, and the table is borrowed exclusively.
        unsafe { self.0.entry::<T>(index).as_mut() }
    }
}

/// An object's maps, each made by the function of [`Map`] that has its name.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "the type says it")]
pub struct Maps {
    pub state: &'static Map,
    pub nodes: &'static Map,
    pub buckets: &'static Map,
    pub mailbox: &'static Map,
}

impl Maps {
    /// # Safety
    ///
    /// The maps were made for `P`, and nothing else uses them while the result lives.
    #[inline(always)]
    unsafe fn open<P: Policy>(self) -> Option<(Engine<P>, &'static mut Mailbox)> {
        // SAFETY: maps start as zeros, which is a valid value of each type, and the rest is the
        // caller's promise.
        let ((state, policy), mailbox) = unsafe {
            let state = self.state.entry::<(State<P::Data>, P)>(0).as_mut()?;
            (state, self.mailbox.entry::<Mailbox>(0).as_mut()?)
        };
        let (nodes, buckets) = (Table(self.nodes, PhantomData), Table(self.buckets, PhantomData));
        let (state, policy) = (Own(state.into()), Own(policy.into()));
        Some((Engine { policy, cache: Cache(Store { state, nodes, buckets }) }, mailbox))
    }

    /// Starts the engine if need be, and calls `step` until it returns 0 or the run is long enough.
    ///
    /// # Safety
    ///
    /// The maps were made for `P`, and one run at a time uses them.
    #[inline(always)]
    pub unsafe fn run<P: Policy>(self, step: impl Fn() -> u32) -> Option<()> {
        // SAFETY: the caller's promise, and this engine is not used after the first `step`.
        let (mut engine, mailbox) = unsafe { self.open::<P>() }?;
        if engine.cache.0.state.used == 0 {
            engine.start(&mailbox.setup);
        }
        crate::repeat(STEPS_MAX, |_| go_on_if(step() != 0));
        // SAFETY: the caller's promise, and no `step` is running.
        let (engine, mailbox) = unsafe { self.open::<P>() }?;
        mailbox.counts = *engine.counts();
        Some(())
    }

    /// Takes one step, if there is one to take and room for its victim.
    ///
    /// # Safety
    ///
    /// As for [`Self::run`], whose `step` this is.
    #[inline(always)]
    pub unsafe fn step<P: Policy>(self) -> Option<()> {
        // SAFETY: the caller's promise.
        let (mut engine, mailbox) = unsafe { self.open::<P>() }?;
        if mailbox.taken >= mailbox.posted || mailbox.named as usize >= BATCH {
            return None;
        }
        match engine.step(&mut mailbox.events[wrap::<BATCH>(mailbox.taken)]) {
            Step::Done => mailbox.taken += 1,
            Step::Again => {}
            Step::Named(victim) => {
                mailbox.victims[wrap::<BATCH>(mailbox.named)] = victim;
                mailbox.named += 1;
            }
        }
        Some(())
    }
}

/// Makes the eBPF object that is being built export this [`Policy`].
#[macro_export]
macro_rules! export_policy {
    ($policy:ty) => {
        // SAFETY, of the names and sections: an object has one policy, so nothing else has them.
        const _: () = {
            use $crate::eviction::runtime::bpf::{Map, Maps};
            use $crate::eviction::{About, Policy};

            #[unsafe(no_mangle)]
            #[unsafe(link_section = "downstack_about_v1")]
            static ABOUT: About = <$policy as Policy>::ABOUT;
            #[unsafe(no_mangle)]
            #[unsafe(link_section = "maps")]
            static STATE: Map = Map::state::<$policy>();
            #[unsafe(no_mangle)]
            #[unsafe(link_section = "maps")]
            static NODES: Map = Map::nodes::<$policy>();
            #[unsafe(no_mangle)]
            #[unsafe(link_section = "maps")]
            static BUCKETS: Map = Map::buckets();
            #[unsafe(no_mangle)]
            #[unsafe(link_section = "maps")]
            static MAILBOX: Map = Map::mailbox();

            #[inline(always)]
            fn maps() -> Maps {
                Maps { state: &STATE, nodes: &NODES, buckets: &BUCKETS, mailbox: &MAILBOX }
            }

            // The verifier checks a global function once, and not for each turn of its caller's loop.
            #[unsafe(no_mangle)]
            #[inline(never)]
            extern "C" fn downstack_step() -> u32 {
                // SAFETY: these are the policy's maps, and only `run` calls this.
                unsafe { maps().step::<$policy>() }.is_some().into()
            }

            #[unsafe(no_mangle)]
            #[unsafe(link_section = "raw_tp")]
            extern "C" fn downstack_policy_v1(_context: *mut ::core::ffi::c_void) -> u32 {
                // SAFETY: these are the policy's maps, and a loader makes one run at a time.
                unsafe { maps().run::<$policy>(|| downstack_step()) }.is_none().into()
            }

            #[panic_handler]
            fn panic(_: &::core::panic::PanicInfo<'_>) -> ! {
                loop {}
            }
        };
    };
}
