// The CUDA hooks that torch's C++ needs outside its operators: the current device and pinned memory.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

using c10::Device, c10::Stream;

static thread_local int current_index = 0;
extern "C" int get_current_device() { return current_index; }
extern "C" int exchange_device(int index) {
    return index < 0 ? -1 : std::exchange(current_index, index);
}

struct TwoDeviceGuard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
    c10::DeviceIndex deviceCount() const noexcept override { return 2; }
    Device getDevice() const override { return Device(c10::kCUDA, current_index); }
    void setDevice(Device device) const override { exchange_device(device.index()); }
    void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
    Device exchangeDevice(Device device) const override {
        const Device previous = getDevice();
        setDevice(device);
        return previous;
    }
    Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
    Stream exchangeStream(Stream stream) const noexcept override { return stream; }
};

struct EmulatedHooks : at::CUDAHooksInterface {
    void init() const override {}
    bool isBuilt() const override { return true; }
    bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
    c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};

extern "C" void install() {
    static c10::impl::DeviceGuardImplRegistrar guard(c10::kCUDA, new TwoDeviceGuard);
    // torch has already made its one hooks object, so the new one is constructed at its address.
    new ((void*)&at::detail::getCUDAHooks()) EmulatedHooks;
}
