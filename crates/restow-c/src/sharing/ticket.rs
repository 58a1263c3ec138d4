//! The text that a sender hands to a receiver.

use std::fmt;
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;

/// `RESTOW_TICKET_START`.
const START: &str = "restow ";

pub(super) struct Ticket {
    pub(super) socket: String,
    /// The addresses of each piece in the sender's span.
    pub(super) pieces: Vec<Range<u64>>,
}

impl Ticket {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let mut words = text.strip_prefix(START)?.split(' ');
        let socket = words.next()?.to_owned();
        let piece = |word: &str| {
            let (start, end) = word.split_once('-')?;
            Some(start.parse().ok()?..end.parse().ok()?).filter(|piece| !piece.is_empty())
        };
        Some(Self { socket, pieces: words.map(piece).collect::<Option<_>>()? })
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{START}{}", self.socket)?;
        self.pieces.iter().try_for_each(|piece| write!(f, " {}-{}", piece.start, piece.end))
    }
}

/// An abstract socket leaves no file behind.
pub(super) fn address_of(socket: &str) -> std::io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("restow-{socket}"))
}
