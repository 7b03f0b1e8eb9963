//! RSA keys for the simulator's service account.
//!
//! Searching for primes takes seconds in a debug build, so the keys are computed from primes that
//! anyone can guess. They protect nothing.

use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use num_bigint::BigUint;
use ring::signature::{RSA_PKCS1_2048_8192_SHA512, RsaPublicKeyComponents};

const EXPONENT: u32 = 65537;
/// The DER of PKCS#8's algorithm identifier for RSA.
const RSA_ENCRYPTION: &[u8] = b"\x30\x0d\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x01\x05\x00";

/// A 2048-bit RSA key.
#[derive(Clone, Debug)]
pub struct RsaKey {
    modulus: Vec<u8>,
    pkcs1: Vec<u8>,
}

impl RsaKey {
    /// The key that the simulator's service account signs with.
    pub fn registered() -> Self {
        static KEY: LazyLock<RsaKey> =
            LazyLock::new(|| RsaKey::of(&prime(15, 1627), &prime(13, 1125)));
        KEY.clone()
    }

    /// A valid key that the simulator does not know.
    pub fn unregistered() -> Self {
        static KEY: LazyLock<RsaKey> =
            LazyLock::new(|| RsaKey::of(&prime(14, 309), &prime(12, 1037)));
        KEY.clone()
    }

    fn of(p: &BigUint, q: &BigUint) -> Self {
        let (n, e) = (p * q, BigUint::from(EXPONENT));
        let d = e.modinv(&((p - 1u8) * (q - 1u8))).expect("the exponent divides neither factor");
        let q_inverse = q.modinv(p).expect("distinct primes are coprime");
        let (dp, dq) = (&d % (p - 1u8), &d % (q - 1u8));
        let numbers = [&BigUint::ZERO, &n, &e, &d, p, q, &dp, &dq, &q_inverse];
        Self { modulus: n.to_bytes_be(), pkcs1: der(0x30, &numbers.map(integer).concat()) }
    }

    /// The private key as PEM-encoded PKCS#1.
    pub fn pkcs1_pem(&self) -> String {
        pem("RSA PRIVATE KEY", &self.pkcs1)
    }

    /// The private key as PEM-encoded PKCS#8.
    pub fn pkcs8_pem(&self) -> String {
        let parts = [&integer(&BigUint::ZERO), RSA_ENCRYPTION, &der(0x04, &self.pkcs1)];
        pem("PRIVATE KEY", &der(0x30, &parts.concat()))
    }

    pub(crate) fn verifies_rs512(&self, message: &[u8], signature: &[u8]) -> bool {
        let n = self.modulus.clone();
        let public = RsaPublicKeyComponents { n, e: BigUint::from(EXPONENT).to_bytes_be() };
        public.verify(&RSA_PKCS1_2048_8192_SHA512, message, signature).is_ok()
    }
}

/// The first prime above `top * 2^1020` lies `offset` past it.
fn prime(top: u8, offset: u32) -> BigUint {
    (BigUint::from(top) << 1020u32) + offset
}

fn integer(number: &BigUint) -> Vec<u8> {
    let mut bytes = number.to_bytes_be();
    if bytes[0] >= 0x80 {
        bytes.insert(0, 0);
    }
    der(0x02, &bytes)
}

fn der(tag: u8, content: &[u8]) -> Vec<u8> {
    let header = match (content.len() as u16).to_be_bytes() {
        [0, short @ ..0x80] => vec![tag, short],
        [0, low] => vec![tag, 0x81, low],
        [high, low] => vec![tag, 0x82, high, low],
    };
    [&header, content].concat()
}

fn pem(label: &str, der: &[u8]) -> String {
    let lines: Vec<_> = der.chunks(48).map(|chunk| STANDARD.encode(chunk)).collect();
    format!("-----BEGIN {label}-----\n{}\n-----END {label}-----\n", lines.join("\n"))
}
