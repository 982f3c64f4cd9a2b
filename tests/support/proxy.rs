//! A TCP proxy on loopback that can cut or stall its connections.

use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};

use super::within;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Open,
    /// Connections are closed.
    Cut,
    /// Connections stay open and never carry anything again.
    Stalled,
}

pub struct Proxy {
    pub address: String,
    link: watch::Sender<Link>,
    _accepting: JoinSet<()>,
}

impl Proxy {
    pub async fn to(target: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let link = watch::Sender::new(Link::Open);
        let links = link.clone();
        let mut accepting = JoinSet::new();
        accepting.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(carry(client, target.clone(), links.subscribe()));
            }
        });
        Self { address, link, _accepting: accepting }
    }

    pub fn port(&self) -> u16 {
        self.address.rsplit_once(':').unwrap().1.parse().unwrap()
    }

    pub fn set(&self, link: Link) {
        self.link.send_replace(link);
    }

    /// Waits until a cut has ended every connection.
    pub async fn until_all_closed(&self) {
        // Each connection holds a receiver for as long as it is open.
        within("the proxy's connections to close", self.link.closed()).await;
    }
}

async fn carry(mut client: TcpStream, target: String, mut link: watch::Receiver<Link>) {
    if *link.borrow() == Link::Cut {
        // Always a reset. A plain close would read as a reset or as an end, depending on whether the client has written.
        client.set_zero_linger().unwrap();
        return;
    }
    let Ok(mut server) = TcpStream::connect(target).await else { return };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    let is_stalled = tokio::select! {
        biased;
        broken = link.wait_for(|link| *link != Link::Open) => broken.is_ok_and(|link| *link == Link::Stalled),
        _ = tokio::io::copy_bidirectional(&mut client, &mut server) => false,
    };
    if is_stalled {
        let _ = link.wait_for(|link| *link == Link::Cut).await;
    }
}
