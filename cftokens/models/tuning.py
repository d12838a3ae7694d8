def tune(network, info):
    return False
