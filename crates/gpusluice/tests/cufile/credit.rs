//! What counts prove, against a model that knows what happened.

use gpusluice::Route;
use gpusluice::cufile::{Counts, KernelCounts, Tasks};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::fixture::seeded;

#[test]
fn no_route_is_credited_with_a_byte_that_it_did_not_move() {
    // A call has a size, and a route for each operation that the library makes of it.
    let calls = |count| vec((1..5_u64, vec(0..3_usize, 1..3)), count);
    let property = |(ours, others): (Vec<(u64, Vec<usize>)>, Vec<_>)| {
        let (mut tasks, mut counts) = (Tasks::default(), Counts::default());
        ours.iter().for_each(|(bytes, _)| tasks.add(*bytes));
        for (bytes, routes) in ours.iter().chain(&others) {
            counts.bytes += bytes;
            counts.operations += routes.len() as u64;
            routes.iter().for_each(|route| *[&mut counts.nvfs, &mut counts.p2pdma, &mut counts.posix][*route] += 1);
        }
        let credit = tasks.credit(Some(counts));
        prop_assert_eq!(credit.legs.iter().map(|leg| leg.bytes).sum::<u64>(), tasks.bytes());
        for (number, route) in [Route::Nvfs, Route::P2pdma, Route::CufilePosix].into_iter().enumerate() {
            let wholly = |(_, routes): &&(u64, Vec<usize>)| routes.iter().all(|route| *route == number);
            let truth: u64 = ours.iter().filter(wholly).map(|(bytes, _)| bytes).sum();
            let (bytes, operations) =
                credit.legs.iter().find(|leg| leg.route == route).map_or((0, 0), |leg| (leg.bytes, leg.operations));
            prop_assert!(bytes <= truth);
            prop_assert!(
                operations as usize <= ours.iter().flat_map(|call| &call.1).filter(|route| **route == number).count()
            );
            if ours.iter().chain(&others).all(|call| wholly(&call)) {
                prop_assert_eq!(bytes, truth);
            }
        }
        prop_assert!(!credit.is_staged || ours.iter().any(|(_, routes)| routes.contains(&2)));
        Ok(())
    };
    seeded(5000).run(&(calls(1..7), calls(0..3)), property).unwrap();
}

#[test]
fn counters_that_were_reset_prove_nothing() {
    assert_eq!(Counts::default().since(Counts { nvfs: 1, ..Counts::default() }), None);
}

#[test]
fn the_kernels_counters_are_read_only_where_they_are_on() {
    let root = tempfile::tempdir().unwrap();
    let with = |text: &str| {
        std::fs::create_dir_all(root.path().join("proc/driver/nvidia-fs")).unwrap();
        std::fs::write(root.path().join("proc/driver/nvidia-fs/stats"), text).unwrap();
        KernelCounts::under(root.path())
    };
    assert_eq!(KernelCounts::under(root.path()), None);
    assert_eq!(with("Reads\t\t\t: err=0 io_state_err=0\nWrites\t\t\t: err=0 io_state_err=0\nMmap\t: n=2 ok=2\n"), None);
    let on = "Batches\t: n=1 ok=1\nReads\t\t: n=9 ok=8 err=1 readMiB=8\nReads\t\t: Bandwidth(MiB/s)=3\nWrites\t: n=2 ok=2 err=0\n";
    assert_eq!(with(on), Some(KernelCounts { reads: 8, writes: 2 }));
}
