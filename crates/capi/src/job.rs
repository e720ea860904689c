//! `gpusluice_job`.

use std::ffi::c_int;

use gpusluice::Job;

use crate::arguments::given;
use crate::receipt::{ReceiptOut, with_receipt};
use crate::status::{Status, guard};

#[unsafe(no_mangle)]
extern "C" fn gpusluice_job_done(job: Option<&Job>) -> c_int {
    // Whoever polls a job that cannot be asked goes on to `wait`, and learns why.
    let mut done = true;
    guard(|| given("job", job).map(|job| done = job.done()));
    done.into()
}

#[unsafe(no_mangle)]
extern "C" fn gpusluice_job_wait(job: Option<&Job>, receipt: ReceiptOut) -> Status {
    with_receipt(receipt, || given("job", job)?.wait())
}

#[unsafe(no_mangle)]
extern "C" fn gpusluice_job_free(job: Option<Box<Job>>) {
    guard(|| {
        drop(job);
        Ok(())
    });
}
