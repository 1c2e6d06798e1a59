//! The tools, on the simulator.

mod selftest;
