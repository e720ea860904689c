//! `gpusluice_volume`.

use gpusluice::{Result, Volume, VolumeOptions};

use crate::arguments::{Out, Text, cleared, given, list};
use crate::options::Options;
use crate::receipt::{ReceiptOut, with_receipt};
use crate::status::{Status, guard};

#[unsafe(no_mangle)]
unsafe extern "C" fn gpusluice_volume_open(
    paths: *const Text,
    count: usize,
    mode: Text,
    options: *const Text,
    volume: Out<Option<Box<Volume>>>,
) -> Status {
    let volume = cleared(volume);
    guard(|| {
        let volume = given("volume", volume)?;
        // SAFETY: the header asks for `count` paths, and for options that end with a null.
        let (paths, options) =
            unsafe { (list("paths", paths, count)?, VolumeOptions::new().mode(mode.named("mode")?).with(options)?) };
        let paths: Vec<_> = paths.iter().map(|path| path.get("paths[i]")).collect::<Result<_>>()?;
        *volume = Some(Box::new(options.open(paths)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn gpusluice_volume_handle(volume: Option<&Volume>) -> u64 {
    volume.map_or(0, Volume::handle)
}

#[unsafe(no_mangle)]
extern "C" fn gpusluice_volume_size(volume: Option<&Volume>) -> u64 {
    volume.map_or(0, Volume::len)
}

#[unsafe(no_mangle)]
extern "C" fn gpusluice_volume_check(volume: Option<&Volume>) -> Status {
    guard(|| given("volume", volume)?.check())
}

#[unsafe(no_mangle)]
extern "C" fn gpusluice_volume_flush(volume: Option<&Volume>) -> Status {
    guard(|| given("volume", volume)?.flush())
}

#[unsafe(no_mangle)]
extern "C" fn gpusluice_volume_invalidate(volume: Option<&Volume>) -> Status {
    guard(|| given("volume", volume)?.invalidate())
}

#[unsafe(no_mangle)]
extern "C" fn gpusluice_volume_receipt(volume: Option<&Volume>, receipt: ReceiptOut) -> Status {
    with_receipt(receipt, || given("volume", volume)?.receipt())
}

#[unsafe(no_mangle)]
extern "C" fn gpusluice_volume_close(volume: Option<Box<Volume>>) -> Status {
    guard(|| volume.map_or(Ok(()), |volume| volume.close()))
}

#[unsafe(no_mangle)]
extern "C" fn gpusluice_volume_abort(volume: Option<&Volume>) {
    guard(|| given("volume", volume).map(Volume::abort));
}
