//! The calls that the library makes.

use std::io;
use std::sync::Arc;

use gpusluice_io::Source;
use gpusluice_io::remote::{Address, Entry, Service, Upload};
use object_store::ObjectStoreExt;
use object_store::path::Path;

use crate::channel::RemoteSource;
use crate::connection::Tally;
use crate::failure::Failure;
use crate::object::{Kind, Object, Place};
use crate::runtime::run;
use crate::upload::Parts;

/// Serves `s3://`, `gs://`, `az://`, `hf://`, `http://` and `https://`.
#[derive(Clone, Copy, Debug)]
pub struct Remote;

impl Service for Remote {
    fn open(&self, address @ Address { should_stop, .. }: Address) -> io::Result<(Arc<dyn Source>, String)> {
        let object = run(should_stop, Object::open(Place::of(address)?))?;
        let opened = if let Kind::Web(file) = &object.place.kind { file.url_of_commit() } else { None };
        Ok((Arc::new(RemoteSource::new(object.into(), should_stop)), opened.unwrap_or_else(|| address.url.into())))
    }

    fn list(&self, folder: Address) -> io::Result<Vec<Entry>> {
        let place = Place::of(folder)?;
        let found = run(folder.should_stop, async move {
            let (bucket, key) = &place.in_bucket().await?;
            bucket
                .retrying((&Tally::default(), 0), |store| async move { store.list_with_delimiter(Some(key)).await })
                .await
        })?;
        let entry = |path: &Path, written| Entry { name: path.filename().unwrap_or_default().into(), written };
        let objects = found.objects.iter().map(|object| entry(&object.location, Some(object.last_modified.into())));
        Ok(objects.chain(found.common_prefixes.iter().map(|folder| entry(folder, None))).collect())
    }

    fn remove(&self, address: Address) -> io::Result<()> {
        let place = Place::of(address)?;
        Ok(run(address.should_stop, async move {
            let (bucket, key) = &place.in_bucket().await?;
            match bucket.retrying((&Tally::default(), 0), |store| async move { store.delete(key).await }).await {
                Err(Failure::Missing(_)) => Ok(()),
                result => result,
            }
        })?)
    }

    fn copy(&self, from: Address, to: &str) -> io::Result<()> {
        let places = (Place::of(from)?, Place::of(Address { url: to, ..from })?);
        Ok(run(from.should_stop, async move {
            let ((bucket, from), (_, to)) = (&places.0.in_bucket().await?, &places.1.in_bucket().await?);
            bucket.retrying((&Tally::default(), 0), |store| async move { store.copy(from, to).await }).await
        })?)
    }

    fn upload(&self, address: Address, len: u64) -> io::Result<Box<dyn Upload>> {
        let place = Place::of(address)?;
        Ok(Box::new(Parts::new(
            run(address.should_stop, async move { place.in_bucket().await })?,
            len,
            address.should_stop,
        )))
    }
}

macro_rules! hide_crc_fast {
    ($($name:ident)*) => {
        std::arch::global_asm!($(concat!(".weak crc_fast_", stringify!($name), "\n.hidden crc_fast_", stringify!($name))),*);
    };
}

// object_store switches on the C interface of crc-fast, and Rust exports that from every shared library that links it.
// Ours would then stand in for a program's own copy. The linker hides a symbol that any object file declares hidden,
// and this module's is always linked.
hide_crc_fast! {
    checksum checksum_combine checksum_combine_with_params checksum_file checksum_file_with_params
    checksum_with_params clear_error crc32_iscsi crc32_iso_hdlc crc64_nvme digest_combine digest_finalize
    digest_finalize_reset digest_free digest_get_amount digest_get_state digest_new digest_new_with_init_state
    digest_new_with_params digest_reset digest_update error_message get_calculator_target get_custom_params
    get_last_error get_version
}
