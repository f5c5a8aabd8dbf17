//! SOCKS5 (RFC 1928): `CONNECT`, without authentication.

use std::io;
use std::net::IpAddr;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy_bidirectional};
use tokio::time::timeout;

use super::address::{Host, Target};
use super::dial::{DialError, Dialer, REQUEST_TIMEOUT, Traffic};
use super::mirror::Mirror;

pub(super) const VERSION: u8 = 5;

/// What is left to do with the connection.
#[derive(PartialEq, Eq)]
pub(super) enum Next {
    Close,
    Mirror,
}

pub(super) async fn serve(
    mut client: impl AsyncRead + AsyncWrite + Unpin,
    dialer: &Dialer<'_>,
) -> io::Result<Next> {
    let target = match timeout(REQUEST_TIMEOUT, handshake(&mut client)).await?? {
        Ok(target) if Mirror::is_at(&target) => {
            return answer(&mut client, Reply::Succeeded).await.map(|()| Next::Mirror);
        }
        Ok(target) => target,
        Err(reply) => return answer(&mut client, reply).await.map(|()| Next::Close),
    };
    let reply = match dialer.dial(&target, Traffic::Tcp).await {
        Ok(mut server) => {
            answer(&mut client, Reply::Succeeded).await?;
            return copy_bidirectional(&mut client, &mut server.stream).await.map(|_| Next::Close);
        }
        Err(DialError::Refused(_)) => Reply::NotAllowed,
        Err(DialError::Failed(_, error)) => match error.kind() {
            io::ErrorKind::ConnectionRefused => Reply::ConnectionRefused,
            io::ErrorKind::TimedOut => Reply::TimedOut,
            _ => Reply::HostUnreachable,
        },
    };
    answer(&mut client, reply).await.map(|()| Next::Close)
}

const NO_AUTHENTICATION: u8 = 0;
const NO_ACCEPTABLE_METHOD: u8 = 0xff;
const CONNECT: u8 = 1;
const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;

#[derive(Clone, Copy)]
enum Reply {
    Succeeded = 0,
    NotAllowed = 2,
    HostUnreachable = 4,
    ConnectionRefused = 5,
    TimedOut = 6,
    UnsupportedCommand = 7,
    UnsupportedAddress = 8,
}

async fn handshake(
    client: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> io::Result<Result<Target, Reply>> {
    client.read_u8().await?;
    let acceptable = read_counted(client).await?.contains(&NO_AUTHENTICATION);
    let method = if acceptable { NO_AUTHENTICATION } else { NO_ACCEPTABLE_METHOD };
    client.write_all(&[VERSION, method]).await?;
    client.flush().await?;
    if !acceptable {
        return Err(io::Error::other("the SOCKS client insists on authentication"));
    }

    let [version, command, _, address_kind] = client.read_u32().await?.to_be_bytes();
    let host = match address_kind {
        IPV4 => Some(IpAddr::V4(client.read_u32().await?.into()).into()),
        IPV6 => Some(IpAddr::V6(client.read_u128().await?.into()).into()),
        NAME => str::from_utf8(&read_counted(client).await?).ok().and_then(Host::parse),
        _ => return Ok(Err(Reply::UnsupportedAddress)),
    };
    let port = client.read_u16().await?;
    if (version, command) != (VERSION, CONNECT) {
        return Ok(Err(Reply::UnsupportedCommand));
    }
    Ok(host.map(|host| Target { host, port }).ok_or(Reply::HostUnreachable))
}

async fn read_counted(client: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await?;
    Ok(bytes)
}

/// The bound address is left blank: the host's own addresses are not the sandbox's business.
async fn answer(client: &mut (impl AsyncWrite + Unpin), reply: Reply) -> io::Result<()> {
    client.write_all(&[VERSION, reply as u8, 0, IPV4, 0, 0, 0, 0, 0, 0]).await?;
    client.flush().await
}
