import gpusluice as gs


def test_load_into_needs_no_second_copy_on_a_gpu_that_is_nine_tenths_full(tmp_path, torch):
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, device="cuda") for _ in range(4)))
    gs.checkpoint.save_file(model, tmp_path)
    expected = [parameter.sum().item() for parameter in model.parameters()]
    for parameter in model.parameters():
        parameter.data.zero_()
    free, total = torch.cuda.mem_get_info()
    ballast = torch.empty(max(0, free - total // 10), dtype=torch.uint8, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    with gs.checkpoint.open(tmp_path) as checkpoint:
        checkpoint.load_into(model)
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del ballast
    torch.cuda.empty_cache()
    assert extra == 0
    assert [parameter.sum().item() for parameter in model.parameters()] == expected


def test_a_load_takes_only_its_size_and_one_tensor_keeps_little_of_that(tmp_path, torch):
    expected = {f"{number:02}": torch.full((3 << 20,), number, device="cuda") for number in range(64)}
    gs.checkpoint.save_file(expected, tmp_path)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    loaded = gs.checkpoint.load_file(tmp_path)
    assert torch.cuda.memory_reserved() - before <= 64 * 24 << 20
    assert all(torch.equal(loaded[name], tensor) for name, tensor in expected.items())
    kept = loaded.pop("30")
    loaded.clear()
    torch.cuda.empty_cache()
    assert kept.untyped_storage().nbytes() <= torch.cuda.memory_reserved() - before <= 256 << 20


def test_a_save_and_a_load_wait_for_the_work_on_their_stream(tmp_path, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(1 << 20, device="cuda")
        torch.cuda._sleep(100_000_000)
        gs.checkpoint.save_file({"a": tensor.fill_(1)}, tmp_path)
        torch.cuda._sleep(100_000_000)
        with gs.checkpoint.open(tmp_path) as checkpoint:
            checkpoint.load_into({"a": tensor.fill_(2)})
        assert tensor.eq(1).all()
