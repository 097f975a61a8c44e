import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GATConv, GCNConv, global_mean_pool

from tests.ecosystem.harness import SAMPLES, Case, Wrapped, assert_exact, each_plan


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = GCNConv(4, 8), GATConv(8, 3)

    def forward(self, batch):
        hidden = self.first(batch.x.to(self.first.bias.dtype), batch.edge_index).tanh()
        return self.second(hidden, batch.edge_index)


def graph(index):
    generator, nodes = torch.Generator().manual_seed(index), 3 + index * 4 % 9
    return Data(
        x=torch.randn(nodes, 4, generator=generator),
        edge_index=torch.randint(nodes, (2, 2 * nodes + index), generator=generator),
        y=torch.tensor([index % 3]),
        node_y=torch.randint(3, (nodes,), generator=generator),
        train_mask=torch.arange(nodes) <= index % 4,
        name=f"graph {index}",
    )


def of_graphs(network, batch):
    return F.cross_entropy(global_mean_pool(network(batch), batch.batch), batch.y)


def of_labelled_nodes(network, batch):
    return F.cross_entropy(network(batch)[batch.train_mask], batch.node_y[batch.train_mask])


def of_edges(network, batch):
    sources, targets = network(batch)[batch.edge_index]
    return -F.logsigmoid((sources * targets).sum(1)).mean()


@each_plan
@pytest.mark.parametrize("loss_of", [of_graphs, of_labelled_nodes, of_edges])
def test_the_gradient_is_that_of_one_big_batch(loss_of, plan):
    graphs = [graph(index) for index in range(SAMPLES)]
    assert_exact(Case(Wrapped(Network(), loss_of), graphs, Batch.from_data_list, lambda batch: batch.num_graphs), plan)
