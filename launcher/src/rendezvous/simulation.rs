//! Many hosts on a simulated clock and network.
