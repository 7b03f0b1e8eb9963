//! The certificate that the HTTPS server presents: read from files, or self-signed.

use std::fs;
use std::io::Write;
use std::net::IpAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair, SanType};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use super::options::path;
use crate::client::{crypto, parse_chain};
use crate::config::file::read_text;
use crate::{Error, Flags, Result};

/// The file names in `--cert-dir`, which a Go controller may have filled before us.
const FILE_STEM: &str = "cloud-controller-manager";
const VALIDITY: Duration = Duration::from_secs(365 * 24 * 3600);
/// Clients whose clock is behind must accept a certificate made just now.
const BACKDATE: Duration = Duration::from_secs(3600);

pub(super) type Certificate = Arc<SingleCertAndKey>;

/// A certificate and its key on disk, where their successors will appear too.
pub(super) struct Files {
    certificate: PathBuf,
    key: PathBuf,
}

/// The certificate to start with, and its files unless it is kept in memory.
pub(super) fn open(flags: &Flags, address: IpAddr) -> Result<(Certificate, Option<Files>)> {
    let given = path(flags, "tls-cert-file").zip(path(flags, "tls-private-key-file"));
    let files = match (given, path(flags, "cert-dir")) {
        (Some((certificate, key)), _) => Files { certificate, key },
        (None, Some(directory)) => Files::generated_in(&directory, address)?,
        (None, None) => {
            let (certificate, key) = self_signed(address)?;
            return Ok((parse(&certificate, &key)?, None));
        }
    };
    Ok((files.read()?, Some(files)))
}

impl Files {
    fn generated_in(directory: &Path, address: IpAddr) -> Result<Self> {
        let stem = directory.join(FILE_STEM);
        let files =
            Self { certificate: stem.with_extension("crt"), key: stem.with_extension("key") };
        // Half a pair is left alone: reading it names the file that is missing.
        if !files.certificate.exists() && !files.key.exists() {
            let (certificate, key) = self_signed(address)?;
            let write = || {
                fs::create_dir_all(directory)?;
                let mut private = fs::File::options();
                private.write(true).create_new(true).mode(0o600);
                private.open(&files.key)?.write_all(key.as_bytes())?;
                fs::write(&files.certificate, certificate)
            };
            write().map_err(|error| {
                Error::invalid(format!(
                    "--cert-dir {}: {error}; make it writable, or leave the flag out to keep the certificate in memory",
                    directory.display()
                ))
                .with_source(error)
            })?;
        }
        Ok(files)
    }

    pub(super) fn read(&self) -> Result<Certificate> {
        parse(&read_text(&self.certificate)?, &read_text(&self.key)?).map_err(|error| {
            let (certificate, key) = (self.certificate.display(), self.key.display());
            error.context(format!("cannot serve the certificate {certificate} with the key {key}"))
        })
    }
}

// The PEM parser's own errors quote their input, which here may be the private key.
fn parse(certificate: &str, key: &str) -> Result<Certificate> {
    let chain = parse_chain(certificate.as_bytes())?;
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
        .map_err(|_| Error::invalid("expected an unencrypted private key in PEM format"))?;
    let pair = CertifiedKey::from_der(chain, key, &crypto()).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => {
            Error::invalid("the key belongs to another certificate")
        }
        other => Error::invalid(other.to_string()),
    })?;
    Ok(Arc::new(pair.into()))
}

/// A certificate and its key as PEM. The key is P-256: making an RSA key would be most of our start-up time.
fn self_signed(address: IpAddr) -> Result<(String, String)> {
    fn failed(error: impl std::error::Error + Send + Sync + 'static) -> Error {
        Error::invalid(format!("cannot make a self-signed certificate: {error}")).with_source(error)
    }
    let mut params =
        CertificateParams::new(["localhost".to_owned(), "127.0.0.1".to_owned()]).map_err(failed)?;
    let bound = SanType::IpAddress(address);
    if !address.is_unspecified() && !params.subject_alt_names.contains(&bound) {
        params.subject_alt_names.push(bound);
    }
    params.distinguished_name.push(DnType::CommonName, FILE_STEM);
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    let now = rcgen::date_time_ymd(1970, 1, 1) + UNIX_EPOCH.elapsed().map_err(failed)?;
    (params.not_before, params.not_after) = (now - BACKDATE, now + VALIDITY);
    let key = KeyPair::generate().map_err(failed)?;
    Ok((params.self_signed(&key).map_err(failed)?.pem(), key.serialize_pem()))
}
