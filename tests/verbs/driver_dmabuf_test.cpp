// A real dma-buf, from Linux's vgem driver. It runs in the guest. The kernel can neither pin nor
// copy from a mapping of one, as with most drivers' buffers.

#include <fcntl.h>
#include <sys/ioctl.h>

#include <algorithm>

#include "verbs/pages.h"

namespace urnic::verbs {
namespace {

constexpr int kDriverAccess = IBV_ACCESS_LOCAL_WRITE | kRemoteAccess;

// The arguments of three of DRM's ioctls, which spares the tests libdrm's headers.

struct CreateDumbBuffer {
  uint32_t height, width, bits_per_pixel, flags, handle, pitch;
  uint64_t size;
};
struct MapDumbBuffer {
  uint32_t handle, padding;
  uint64_t offset;
};
struct ExportBuffer {
  uint32_t handle, flags;
  int32_t fd;
};

struct DriverBuffer : TwoDevices {
  DriverBuffer() {
    if (::ioctl(card, _IOWR('d', 0xb2, CreateDumbBuffer), &buffer) != 0) must(errno);
  }
  DriverBuffer(const DriverBuffer&) = delete;
  DriverBuffer& operator=(const DriverBuffer&) = delete;
  ~DriverBuffer() override { ::close(card); }

  [[nodiscard]] int export_dmabuf() const {
    ExportBuffer request{.handle = buffer.handle, .flags = O_RDWR};
    if (::ioctl(card, _IOWR('d', 0x2d, ExportBuffer), &request) != 0) must(errno);
    return request.fd;
  }

  int card = ::open("/dev/dri/card0", O_RDWR);
  CreateDumbBuffer buffer{.height = 16, .width = 1024, .bits_per_pixel = 32};
};

TEST_F(DriverBuffer, IsReachedThroughItsDmabuf) {
  constexpr uint64_t kOffset = 0x1010;
  constexpr uint64_t kIova = 0x7000'0010;
  constexpr uint32_t kBytes = 40000;
  const int dmabuf = export_dmabuf();
  EXPECT_EQ(refusal(ibv_reg_dmabuf_mr(remote.pd.get(), 0, buffer.size + 1, 0, dmabuf, 0)), EINVAL);
  const auto mr =
      own(ibv_reg_dmabuf_mr(remote.pd.get(), kOffset, kBytes, kIova, dmabuf, kDriverAccess));
  const Connection connection(local, remote);
  const Buffer source = local.buffer(random_bytes(kBytes));
  Bytes expected = random_bytes(buffer.size, 2);
  {
    const Pages view(buffer.size, dmabuf);
    std::ranges::copy(expected, view.data());
    ASSERT_EQ(connection.run(write(source.sge(0, kBytes / 2)).at(kIova, mr->rkey)), IBV_WC_SUCCESS);
    std::ranges::copy(source.slice(0, kBytes / 2), &expected[kOffset]);
    EXPECT_EQ(view.bytes(), expected);
  }
  // Now only the region holds the buffer.
  ::close(dmabuf);
  ::close(std::exchange(card, -1));
  ASSERT_EQ(connection.run(read(source.sge()).at(kIova, mr->rkey)), IBV_WC_SUCCESS);
  EXPECT_EQ(source.bytes, Bytes(&expected[kOffset], &expected[kOffset + kBytes]));
}

TEST_F(DriverBuffer, CannotBePinnedThroughAMapping) {
  const int dmabuf = export_dmabuf();
  const Pages view(buffer.size, dmabuf);
  ::close(dmabuf);
  EXPECT_EQ(refusal(ibv_reg_mr(remote.pd.get(), view.data(), buffer.size, kDriverAccess)), EFAULT);

  MapDumbBuffer place{.handle = buffer.handle};
  ASSERT_EQ(::ioctl(card, _IOWR('d', 0xb3, MapDumbBuffer), &place), 0);
  EXPECT_EQ(refusal(ibv_reg_dmabuf_mr(remote.pd.get(), place.offset, buffer.size, 0, card,
                                      kDriverAccess)),
            EFAULT);
}

}  // namespace
}  // namespace urnic::verbs
