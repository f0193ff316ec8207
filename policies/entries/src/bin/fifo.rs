#![no_std]
#![no_main]

use downstack_eviction::admission::Admission;

downstack_policy::export_policy!(Admission<downstack_eviction::fifo::Fifo>);
