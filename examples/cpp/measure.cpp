// Runs the package of make_package.py on a file of 1080p RGB frames, with libtorch alone:
//
//   ffmpeg -i clip.mp4 -s 1920x1080 -pix_fmt rgb24 -f rawvideo frames.rgb
//   measure camera.pt2 frames.rgb
//
// For each frame it prints the mean of the model's input and the brightest zone's mean.

#include <ATen/ATen.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <cstdio>
#include <fstream>
#include <stdexcept>

constexpr int64_t kBatch = 8, kHeight = 1080, kWidth = 1920, kChannels = 3;
constexpr int64_t kFrameBytes = kHeight * kWidth * kChannels;

void measure(const std::string& package, const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot open " + path);
  torch::inductor::AOTIModelPackageLoader loader(package);
  const at::Device device(loader.get_metadata().at("AOTI_DEVICE_KEY"));
  const auto host = at::TensorOptions(at::kByte).pinned_memory(device.is_cuda());
  const at::Tensor buffer = at::empty({kBatch, kHeight, kWidth, kChannels}, host);

  for (int64_t first = 0; file.peek() != EOF; first += kBatch) {
    file.read(static_cast<char*>(buffer.data_ptr()), buffer.nbytes());
    if (file.gcount() % kFrameBytes) throw std::runtime_error(path + " ends within a frame");
    const int64_t count = file.gcount() / kFrameBytes;
    const auto results = loader.run({buffer.narrow(0, 0, count).to(device)});

    const at::Tensor inputs = results[0].flatten(1).mean(1).cpu();
    const at::Tensor zones = results[1].flatten(1).amax(1).cpu();
    for (int64_t i = 0; i < count; ++i) {
      std::printf("%lld %.5f %.3f\n", static_cast<long long>(first + i), inputs[i].item<float>(),
                  zones[i].item<float>());
    }
  }
}

int main(int argc, char** argv) {
  try {
    if (argc != 3) throw std::runtime_error("usage: measure PACKAGE.pt2 FRAMES.rgb");
    measure(argv[1], argv[2]);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
