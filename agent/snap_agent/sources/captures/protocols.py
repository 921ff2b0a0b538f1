"""Protocol numbers: which are decoded, which never carry media, and the names of the rest."""

# Link types (tcpdump.org/linktypes.html).
LINK_ETHERNET = 1
# By link type: the offset of the EtherType, and the offset of its payload.
ETHERTYPE_LINKS = {LINK_ETHERNET: (12, 14), 113: (14, 16), 276: (0, 20)}  # and Linux cooked
# By link type: the offset of the IP header. Raw IP, and BSD loopback.
IP_LINKS = {**dict.fromkeys([12, 14, 101, 228, 229], 0), 0: 4, 108: 4}
PPP_LINKS = (9, 50)
LINK_NAMES = {105: "IEEE 802.11", 127: "IEEE 802.11 radiotap", 192: "PPI", 239: "NFLOG"}

# EtherTypes, which GRE and GENEVE use too.
IPV4, IPV6 = 0x0800, 0x86DD
BRIDGED_ETHERNET, PPP, PPPOE, MACSEC = 0x6558, 0x880B, 0x8864, 0x88E5
ERSPAN_1_OR_2, ERSPAN_3 = 0x88BE, 0x22EB
MPLS_TYPES = (0x8847, 0x8848)
MAX_LLC_LENGTH = 0x05FF  # up to here, the field is an IEEE 802.3 length
# By EtherType: the size of the tag that precedes the next EtherType.
TAG_BYTES = {
    **dict.fromkeys([0x8100, 0x88A8, 0x9100, 0x9200], 2),  # VLAN
    0x8926: 4,  # VN-Tag
    0x893F: 6,  # IEEE 802.1BR E-Tag
    0x8909: 6,  # Cisco TrustSec metadata
    0x88E7: 16,  # IEEE 802.1ah I-Tag, and the customer's addresses
}
NON_MEDIA_ETHERTYPES = frozenset(
    [
        *(0x0806, 0x8035),  # ARP, RARP
        *(0x0842, 0x6002, 0x9000),  # Wake-on-LAN, DEC MOP, loopback test
        *(0x8808, 0x8809, 0x8902),  # flow control, LACP, connectivity fault management
        *(0x8863, 0x888E, 0x88C7),  # PPPoE discovery, EAPOL, 802.11 preauthentication
        *(0x88CC, 0x88D9, 0x893A, 0x8899),  # LLDP, LLTD, IEEE 1905, Realtek loop detection
        *(0x88F5, 0x88F6, 0x88F7, 0x22EA, 0x22F4),  # MVRP, MMRP, PTP, MSRP, IS-IS
        *(0x887B, 0x88E1, 0x8912),  # HomePlug
        *(0x809B, 0x80F3, 0x8137),  # AppleTalk, AARP, IPX
        *(0x8906, 0x8914, 0x8892, 0x88A4),  # FCoE, FIP, PROFINET, EtherCAT
    ]
)
ETHERTYPE_NAMES = {MACSEC: "MACsec", 0x22F0: "AVTP", 0x22F3: "TRILL", 0x894F: "NSH"}

# PPP protocol numbers. From PPP_FIRST_CONTROL up, they are link and network control.
PPP_PROTOCOLS = {0x21: IPV4, 0x57: IPV6, 0x0281: MPLS_TYPES[0]}
PPP_FIRST_CONTROL = 0x8000

# IP protocol numbers.
TCP, UDP, GRE, ETHERIP, AUTHENTICATION_HEADER, IPV6_FRAGMENT = 6, 17, 47, 97, 51, 44
IPV6_OPTION_HEADERS = (0, 43, 60)
IP_TUNNELS = {4: IPV4, 41: IPV6, 137: MPLS_TYPES[0], 143: BRIDGED_ETHERNET}
# ICMP, IGMP, RSVP, ICMPv6, no next header, EIGRP, OSPF, PIM, VRRP, SCTP (signalling only).
NON_MEDIA_IP_PROTOCOLS = frozenset([1, 2, 46, 58, 59, 88, 89, 103, 112, 132])
ESP_NAME = "IPsec ESP (encrypted)"
IP_PROTOCOL_NAMES = {33: "DCCP", 50: ESP_NAME, 108: "IPComp", 115: "L2TPv3", 136: "UDP-Lite"}

# UDP ports.
VXLAN_PORTS = (4789, 8472)
GENEVE_PORT, TZSP_PORT, GTP_U_PORT, MPLS_PORT, GRE_PORT = 6081, 37_008, 2152, 6635, 4754
TUNNEL_PORTS = frozenset([*VXLAN_PORTS, GENEVE_PORT, TZSP_PORT, GTP_U_PORT, MPLS_PORT, GRE_PORT])
IPSEC_NAT_PORT = 4500
UNDECODED_PORT_NAMES = {IPSEC_NAT_PORT: ESP_NAME, 1194: "OpenVPN (encrypted)", 4569: "IAX2"}
# DNS, NetBIOS, mDNS and LLMNR start with a random ID, so a quarter of them parse as RTP.
NAME_SERVICE_PORTS = frozenset([53, 137, 138, 5353, 5355])
